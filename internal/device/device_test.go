package device

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var card = GPU{Name: "gpu-0000-4b-00-0", UUID: "GPU-3a840fd0-dd39-22da-66b8-5d6a30aa41c3", PCIAddress: "0000:4b:00.0", Index: 2}

func TestEachSpellingSelectsTheGPU(t *testing.T) {
	for _, text := range []string{"2", " 02 ", card.Name, card.UUID, "gpu-3A840FD0-dd39-22da-66b8-5d6a30aa41c3", "0000:4b:00.0", "00000000:4B:00.0", "4b:00.0"} {
		selector, err := ParseSelector(text)
		require.NoError(t, err, text)
		assert.True(t, selector.Matches(card), text)
		assert.False(t, selector.Matches(GPU{Name: "gpu-0001-4b-00-0", PCIAddress: "0001:4b:00.0"}), text)
	}
	for _, text := range []string{"", "-1", "all", "gpu-2", "GPU-3a840fd0", "MIG-3a840fd0-dd39-22da-66b8-5d6a30aa41c3", "4b:00.1"} {
		_, err := ParseSelector(text)
		assert.Error(t, err, text)
	}
}

// Allocations and records hold these names, so they must never change.
func TestNamesOfPartitions(t *testing.T) {
	for profile, want := range map[string]string{"1g.5gb": "1g-5gb-3", "1g.24gb+me": "1g-24gb-me-3", "1g.24gb-me": "1g-24gb-nome-3", "1g.24gb+me.all": "1g-24gb-me-all-3"} {
		name := card.At(Placement{Profile: profile, Start: 3}).Name
		assert.Equal(t, card.Name+"-mig-"+want, name)
		assert.Equal(t, card.Name, CardOf(name))
	}
	assert.Equal(t, card.Name+"-mig-1c-3g-20gb-4-2", card.PartOf(Instance{Placement: Placement{Profile: "3g.20gb", Start: 4}}, Part{ID: 2, Slices: 1}).Name)
}

func TestWhichUsesConflict(t *testing.T) {
	large := Instance{Placement: Placement{"3g.20gb", 4, 4}}
	whole, spanning := Use{Device: card.Whole()}, Use{Device: card.At(large.Placement)}
	part := func(id int) Use { return Use{Device: card.PartOf(large, Part{ID: id, Slices: 1})} }
	small := func(start int) Use { return Use{Device: card.At(Placement{"1g.5gb", start, 1})} }
	share := func(use Use) Use { use.Shared = true; return use }
	for want, pairs := range map[bool][][2]Use{
		true: {
			{whole, whole}, {whole, small(0)}, {spanning, small(4)}, {part(0), part(0)}, {part(0), spanning}, {part(0), small(6)},
			{share(whole), whole}, {share(whole), share(small(0))},
		},
		false: {
			{spanning, small(3)}, {part(0), part(1)}, {share(whole), share(whole)}, {share(small(0)), share(small(0))},
			{whole, {Device: card.Whole(), AdminAccess: true}}, {whole, {Device: card.Monitor()}}, {whole, {Device: GPU{Name: "other"}.Whole()}},
		},
	} {
		for _, pair := range pairs {
			assert.Equal(t, want, pair[0].Conflicts(pair[1]), "%+v", pair)
			assert.Equal(t, want, pair[1].Conflicts(pair[0]), "%+v", pair)
		}
	}
}
