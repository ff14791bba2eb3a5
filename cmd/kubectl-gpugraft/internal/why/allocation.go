package why

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
	"github.com/gpugraft/gpugraft/internal/device"
)

// allocatorLimit bounds all trials together. Some claims take the allocator seconds on each node.
const allocatorLimit = 20 * time.Second

type classes []*resourceapi.DeviceClass

func (c classes) List() ([]*resourceapi.DeviceClass, error) { return c, nil }

func (c classes) Get(name string) (*resourceapi.DeviceClass, error) {
	if i := slices.IndexFunc(c, func(class *resourceapi.DeviceClass) bool { return class.Name == name }); i >= 0 {
		return c[i], nil
	}
	return nil, fmt.Errorf("no DeviceClass %s", name)
}

// trial puts a pod's claims to the scheduler's own allocator, with one obstacle after another taken away.
type trial struct {
	inquiry
	classes  classes
	claims   []*resourceapi.ResourceClaim
	requests [][]*request
	programs *cel.Cache
	holds    map[cluster.Device][]cluster.Hold
	// slices has each node's, with only the devices that match or are held.
	slices map[string][]*resourceapi.ResourceSlice
	// rivals has the holders on each node of a card that has a matching device, and taints those of such devices.
	rivals, taints map[string][]string
}

// byAllocation returns nil if the claims are not what keeps the pod pending, or if it cannot tell.
func (q inquiry) byAllocation(ctx context.Context, nodes nodes, classes classes, claims []*resourceapi.ResourceClaim) (*Answer, error) {
	holds, all, err := q.Holds(ctx)
	if err != nil {
		return nil, err
	}
	t := trial{
		inquiry: q, classes: classes, claims: claims, requests: requestsOf(claims, classes), holds: holds,
		programs: cel.NewCache(100, cel.Features{EnableConsumableCapacity: true}),
		slices:   map[string][]*resourceapi.ResourceSlice{}, rivals: map[string][]string{}, taints: map[string][]string{},
	}
	if err := q.Slices(ctx, "", func(slice *resourceapi.ResourceSlice) { t.add(ctx, slice) }); err != nil {
		return nil, err
	}
	if q.hasOnlyLimits() && nodes == nil && len(t.slices) == 0 {
		return q.noneFree("nvidia.com/"), nil // Its nodes may be in device-plugin mode.
	}
	candidates := map[string]bool{}
	for _, alternatives := range t.requests {
		if !slices.ContainsFunc(alternatives, func(r *request) bool { return r.unmatched() == nil }) {
			return alternatives[0].unmatched(), nil
		}
		for _, r := range alternatives {
			for node := range r.matches {
				candidates[node] = true
			}
		}
	}
	if candidates[""] {
		return nil, nil // Another driver's devices are not tied to one node.
	}
	open, answer := nodes.admitting(slices.Sorted(maps.Keys(candidates)))
	if answer != nil {
		return answer, nil
	}
	limited, cancel := context.WithTimeout(ctx, allocatorLimit)
	defer cancel()
	if answer, err = t.judge(limited, open, all); limited.Err() != nil {
		return nil, ctx.Err()
	}
	return answer, err
}

func (q inquiry) hasOnlyLimits() bool { return len(q.pod.Spec.ResourceClaims) == 0 }

func (t trial) add(ctx context.Context, slice *resourceapi.ResourceSlice) {
	kept := &resourceapi.ResourceSlice{ObjectMeta: metav1.ObjectMeta{Name: slice.Name}, Spec: slice.Spec}
	kept.Spec.Devices = nil
	var node string
	if slice.Spec.NodeName != nil {
		node = *slice.Spec.NodeName
	}
	wanted, holders := map[string]bool{}, map[string][]string{}
	for _, d := range slice.Spec.Devices {
		card, matches := device.CardOf(d.Name), false
		for _, alternatives := range t.requests {
			for _, r := range alternatives {
				matches = r.try(ctx, t.Cluster, t.programs, slice.Spec.Driver, node, &d) || matches
			}
		}
		holds := t.holds[cluster.Device{Driver: slice.Spec.Driver, Pool: slice.Spec.Pool.Name, Name: d.Name}]
		for _, hold := range holds {
			holders[card] = append(holders[card], hold.Holders()...)
		}
		if matches {
			wanted[card] = true
			for _, taint := range d.Taints {
				t.taints[node] = append(t.taints[node], strings.TrimSuffix(taint.Key+"="+taint.Value, "="))
			}
		}
		if matches || len(holds) > 0 {
			kept.Spec.Devices = append(kept.Spec.Devices, d)
		}
	}
	for card := range wanted {
		t.rivals[node] = append(t.rivals[node], holders[card]...)
	}
	t.slices[node] = append(t.slices[node], kept)
}

// ignoring says which obstacles a trial leaves out.
type ignoring struct{ holds, taints, placements bool }

func (t trial) judge(ctx context.Context, nodes []string, seesAll bool) (answer *Answer, err error) {
	var rivals, taints []string
	for _, node := range nodes {
		rivals, taints = append(rivals, t.rivals[node]...), append(taints, t.taints[node]...)
	}
	fits := func(without ignoring) (ok bool) {
		for i := 0; !ok && err == nil && i < len(nodes); i++ {
			ok, err = t.fits(ctx, nodes[i], without)
		}
		return ok
	}
	switch {
	case fits(ignoring{}):
		if !seesAll && strings.Contains(t.verdict(), "cannot allocate all claims") {
			answer = because("taken", "Wait for other pods to end, or ask an operator for more.", "The cluster has such GPUs, but pods that you cannot see hold too many of them")
		}
	case !fits(ignoring{holds: true, taints: true}):
		answer = t.impossible(nodes)
	case len(taints) > 0 && (fits(ignoring{taints: true}) || !fits(ignoring{holds: true})):
		answer = because("device-taint", "Have an operator see to them: kubectl gpugraft gpus shows which.", "The GPUs that would do are out of service, with the taint "+some(taints))
	case fits(ignoring{placements: true}):
		answer = because("fragmented", "End one of those, or ask for a smaller profile.", "A card has enough left, but not in one piece: its partitions are held by "+some(rivals))
	default:
		answer = because("taken", freeSome, "Too few of the GPUs that would do are free: they are held by "+some(rivals))
	}
	return answer, err
}

// impossible is for claims that no node could meet, even if it were empty.
func (t trial) impossible(nodes []string) *Answer {
	for _, alternatives := range t.requests {
		var most int64
		for _, node := range nodes {
			most = max(most, alternatives[0].matches[node])
		}
		if r := alternatives[0]; len(alternatives) == 1 && r.Count > most {
			return tooMany("request "+r.Name, r.Count, most)
		}
	}
	return because("constraint", "Ask for fewer devices, or drop a constraint.", "Each of its requests matches some device, but no node could meet them all together, even if it were empty")
}

// memorySlice matches the counters that give a partition its place on the card.
var memorySlice = regexp.MustCompile(`^m\d+$`)

func (t trial) fits(ctx context.Context, node string, without ignoring) (bool, error) {
	state := structured.AllocatedState{
		AllocatedDevices: sets.New[structured.DeviceID](), AllocatedSharedDeviceIDs: sets.New[structured.SharedDeviceID](), AggregatedCapacity: structured.NewConsumedCapacityCollection(),
	}
	var offered []*resourceapi.ResourceSlice
	for _, slice := range t.slices[node] {
		slice = slice.DeepCopy()
		for i, d := range slice.Spec.Devices {
			if without.taints {
				slice.Spec.Devices[i].Taints = nil
			}
			for _, cost := range d.ConsumesCounters {
				maps.DeleteFunc(cost.Counters, func(name string, _ resourceapi.Counter) bool {
					return without.placements && memorySlice.MatchString(name)
				})
			}
			if !without.holds {
				hold(state, t.holds[cluster.Device{Driver: slice.Spec.Driver, Pool: slice.Spec.Pool.Name, Name: d.Name}])
			}
		}
		offered = append(offered, slice)
	}
	features := structured.Features{AdminAccess: true, ConsumableCapacity: true, DeviceTaints: true, PartitionableDevices: true, PrioritizedList: true}
	allocator, err := structured.NewAllocator(ctx, features, state, t.classes, offered, t.programs)
	if err != nil {
		return false, err
	}
	results, err := allocator.Allocate(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}, t.claims)
	if errors.Is(err, structured.ErrFailedAllocationOnNode) {
		return false, nil
	}
	return len(results) > 0, err
}

func hold(state structured.AllocatedState, holds []cluster.Hold) {
	for _, h := range holds {
		id := structured.MakeDeviceID(h.Result.Driver, h.Result.Pool, h.Result.Device)
		if h.Result.ShareID == nil {
			state.AllocatedDevices.Insert(id)
			continue
		}
		state.AllocatedSharedDeviceIDs.Insert(structured.MakeSharedDeviceID(id, h.Result.ShareID))
		state.AggregatedCapacity.Insert(structured.NewDeviceConsumedCapacity(id, h.Result.ConsumedCapacity))
	}
}
