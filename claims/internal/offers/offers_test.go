package offers

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/migtest"
	"github.com/gpugraft/gpugraft/internal/device"
)

const card = "gpu-0000-10-00-0"

var modern = features.Set{Counters: features.SeparateCounters, Taints: true, Shares: true}

func instance(profile string, start int, own bool) device.Instance {
	p, _ := (&device.MIG{Profiles: migtest.A100()}).Profile(profile)
	return device.Instance{Placement: p.At(start), Own: own, Parts: []device.Part{{UUID: "MIG-a"}}}
}

func layout(t *testing.T, text string) []Layout {
	parsed, err := ParseLayout(text)
	require.NoError(t, err)
	return []Layout{parsed}
}

func TestWhatACardOffers(t *testing.T) {
	off := func(_ *State, gpu *device.GPU) { gpu.MIG.Enabled = false }
	skipping := func(s *State, profiles ...string) {
		s.Features.SharesSkipCounters, s.Settings.Shares.Count, s.Settings.Profiles = true, 2, profiles
	}
	for name, test := range map[string]struct {
		edit            func(*State, *device.GPU)
		want, shortfall string
	}{
		"Ampere is never switched": {edit: func(s *State, g *device.GPU) { off(s, g); s.Settings.SwitchMode = true }, want: "whole"},
		"Hopper only on request":   {edit: func(s *State, g *device.GPU) { off(s, g); g.MIG.Switchable = true }, want: "whole"},
		"Hopper both ways": {want: "whole 7g-40gb-0 monitor", edit: func(s *State, g *device.GPU) {
			off(s, g)
			g.MIG.Switchable, s.Settings.SwitchMode, s.Settings.Profiles = true, true, []string{"7g.40gb"}
		}},
		"hand-made rules out the whole and its slots": {want: "3g-20gb-0 3g-20gb-4 monitor", edit: func(s *State, g *device.GPU) {
			g.MIG.Switchable, s.Settings.SwitchMode, s.Settings.Profiles = true, true, []string{"3g.20gb", "4g.20gb"}
			g.MIG.Instances = []device.Instance{instance("3g.20gb", 0, false)}
		}},
		"a hand-made one has taken the media engines": {want: "1g-5gb-me-0 monitor", edit: func(s *State, g *device.GPU) {
			s.Settings.Profiles, g.MIG.Instances = []string{"1g.5gb+me"}, []device.Instance{instance("1g.5gb+me", 0, false)}
		}},
		"an allocated one outlasts its profile": {want: "1g-5gb-2 7g-40gb-0 monitor", edit: func(s *State, _ *device.GPU) {
			s.Settings.Profiles, s.Held = []string{"7g.40gb"}, map[string]Holding{card + "-mig-1g-5gb-2": {}}
		}},
		"no profile is its own": {want: "monitor", shortfall: "mig.profiles", edit: func(s *State, _ *device.GPU) { s.Settings.Profiles = []string{"1g.99gb"} }},
		"no counters, no overlap": {want: "monitor", shortfall: "no entry for the NVIDIA A100", edit: func(s *State, _ *device.GPU) {
			s.Features, s.Settings.Layouts = features.Set{}, layout(t, "A10=1g.5gb:1")
		}},
		"a layout's are offered once they exist": {want: "3g-20gb-4 monitor", edit: func(s *State, g *device.GPU) {
			s.Features, s.Settings.Layouts = features.Set{}, layout(t, "a100 40GB=3g.20gb:2")
			g.MIG.Instances = []device.Instance{instance("3g.20gb", 4, true)}
		}},
		"a layout that does not fit": {want: "monitor", shortfall: "do not fit", edit: func(s *State, _ *device.GPU) {
			s.Features, s.Settings.Layouts = features.Set{}, layout(t, "A100=3g.20gb:3")
		}},
		"no taints, so a fault withdraws": {want: "monitor", edit: func(s *State, g *device.GPU) { s.Features.Taints, g.Fault.Kind = false, device.FaultXID }},
		"a tainted one can be watched":    {want: "whole monitor", edit: func(s *State, g *device.GPU) { off(s, g); g.Fault.Kind = device.FaultXID }},
		"not ready":                       {want: "monitor", shortfall: "no fabric", edit: func(_ *State, g *device.GPU) { g.Unready = "no fabric" }},
		"left out":                        {edit: func(s *State, _ *device.GPU) { s.Settings.Excluded = []device.Selector{"0"} }},
		"shares are off, but one is left": {want: "monitor", shortfall: "until its last has gone", edit: func(s *State, g *device.GPU) { off(s, g); s.Held = map[string]Holding{card: {AsShares: true}} }},
		"in shares":                       {want: "whole* monitor", edit: func(s *State, g *device.GPU) { off(s, g); s.Settings.Shares.Count = 2 }},
		"not in shares while held whole": {want: "whole monitor", edit: func(s *State, g *device.GPU) {
			off(s, g)
			s.Settings.Shares.Count, s.Held = 2, map[string]Holding{card: {}}
		}},
		"partitions that overlap are in shares": {want: "4g-20gb-0* 7g-40gb-0* monitor", edit: func(s *State, _ *device.GPU) {
			s.Settings.Shares.Count, s.Settings.Profiles = 2, []string{"4g.20gb", "7g.40gb"}
		}},
		"but not where shares skip counters": {want: "4g-20gb-0 7g-40gb-0 monitor", shortfall: "not offered in shares", edit: func(s *State, _ *device.GPU) {
			skipping(s, "4g.20gb", "7g.40gb")
		}},
		"nor is a card that can be switched": {want: "whole 7g-40gb-0 monitor", shortfall: "not offered in shares", edit: func(s *State, g *device.GPU) {
			off(s, g)
			skipping(s, "7g.40gb")
			g.MIG.Switchable, s.Settings.SwitchMode = true, true
		}},
		"nor are those that need the same engines": {shortfall: "not offered in shares", edit: func(s *State, _ *device.GPU) { skipping(s, "1g.5gb+me") },
			want: "1g-5gb-me-0 1g-5gb-me-1 1g-5gb-me-2 1g-5gb-me-3 1g-5gb-me-6 1g-5gb-me-4 1g-5gb-me-5 monitor"},
		"those that all fit at once are": {want: "3g-20gb-4* 3g-20gb-0* monitor", edit: func(s *State, _ *device.GPU) { skipping(s, "3g.20gb") }},
		"and so is a hand-made one": {want: "3g-20gb-4* 3g-20gb-0 4g-20gb-0 monitor", shortfall: "not offered in shares", edit: func(s *State, g *device.GPU) {
			skipping(s, "3g.20gb", "4g.20gb")
			g.MIG.Instances = []device.Instance{instance("3g.20gb", 4, false)}
		}},
		"a share from an earlier release overlaps others": {want: "monitor", shortfall: "in shares, and it offers nothing", edit: func(s *State, _ *device.GPU) {
			skipping(s)
			s.Held = map[string]Holding{card + "-mig-1g-5gb-2": {AsShares: true}}
		}},
		"in shares and for a virtual machine": {want: "whole* vfio monitor", edit: func(s *State, g *device.GPU) { off(s, g); g.VFIO.UUID, s.Settings.Shares.Count = "id", 2 }},
		"only in shares where those skip counters": {want: "whole* monitor", shortfall: "vfio.rebind does not go with shares", edit: func(s *State, g *device.GPU) {
			off(s, g)
			skipping(s)
			g.VFIO.UUID = "id"
		}},
		"but a virtual machine that has it stays listed": {want: "whole* vfio monitor", edit: func(s *State, g *device.GPU) {
			off(s, g)
			skipping(s)
			g.VFIO.UUID, s.Held = "id", map[string]Holding{card + "-vfio": {}}
		}},
		"and with no shares it is offered": {want: "whole vfio monitor", edit: func(s *State, g *device.GPU) { off(s, g); g.VFIO.UUID, s.Features.SharesSkipCounters = "id", true }},
	} {
		state := State{Inventory: migtest.Node(1), Features: modern}
		test.edit(&state, &state.Inventory.Partitioned[0])
		decided := state.Decide()[0]
		var got []string
		for _, d := range decided.Devices {
			short := strings.NewReplacer(card+"-mig-", "", card+"-", "", card, "whole").Replace(d.Name)
			if d.Shares != (Shares{}) {
				short += "*"
			}
			got = append(got, short)
		}
		if decided.Monitored {
			got = append(got, "monitor")
		}
		assert.Equal(t, test.want, strings.Join(got, " "), name)
		assert.Contains(t, decided.Shortfall, test.shortfall, name)
		assert.Equal(t, test.shortfall == "", decided.Shortfall == "", name)
	}
}

func TestNewLayoutWaitsOnlyForTheClaimsInItsWay(t *testing.T) {
	state := State{Inventory: migtest.Node(1), Settings: Settings{Layouts: layout(t, "A100=3g.20gb:2")}, Held: map[string]Holding{card + "-mig-1g-5gb-2": {}}}
	standing := state.Decide()[0].Standing
	require.Len(t, standing, 1)
	assert.Equal(t, card+"-mig-3g-20gb-4", standing[0].Name)
}

func TestHeldGPUKeepsItsTermsAndCountedSharesSpread(t *testing.T) {
	share := func(s device.Share) Holding { return Holding{}.With(device.Assignment{ShareID: "id", Share: s}) }
	state := State{Features: modern, Settings: Settings{Shares: Shares{Count: 8}}, Held: map[string]Holding{
		"a": share(device.Share{Count: 4, Total: 4}), "b": share(device.Share{Count: 1, Total: 8}), "c": share(device.Share{MemoryBytes: 1 << 30}), "d": share(device.Share{}),
	}}
	for _, name := range []string{"a", "b", "c", "d", "e"} {
		state.Inventory.GPUs = append(state.Inventory.GPUs, device.GPU{Name: name, MemoryBytes: 8 << 30})
	}
	var got []string
	for _, decided := range state.Decide() {
		got = append(got, fmt.Sprint(decided.Name, decided.Devices[0].Shares))
	}
	assert.Equal(t, []string{"c{true 0}", "d{false 8}", "e{false 8}", "b{false 8}", "a{false 4}"}, got)
}

func TestGPUsThatNVLinkJoinsAreNeighbours(t *testing.T) {
	var state State
	for name, group := range map[string]string{"a": "x", "b": "y", "c": "", "d": "x", "e": "y"} {
		state.Inventory.GPUs = append(state.Inventory.GPUs, device.GPU{Name: name, NVLinkGroup: group})
	}
	var order []string
	for _, decided := range state.Decide() {
		order = append(order, decided.Name)
	}
	assert.Equal(t, []string{"a", "d", "b", "e", "c"}, order)
}

func FuzzParseLayout(f *testing.F) {
	for _, seed := range []string{"A100 80GB=1g.10gb:2, 3G.40GB:1", "=", "a=1g.5gb:-1", "a=1g.5gb:99999999999"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if parsed, err := ParseLayout(text); err == nil {
			require.LessOrEqual(t, len(parsed.Profiles), maxPartitions)
			require.False(t, parsed.matches(device.GPU{}), "a model must name something")
		}
	})
}
