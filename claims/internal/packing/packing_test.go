package packing

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/claims/internal/migtest"
	"github.com/gpugraft/gpugraft/internal/device"
)

func spelled(placements []device.Placement, profile string) string {
	var words []string
	for _, p := range placements {
		if profile == "" {
			words = append(words, fmt.Sprint(p.Profile, "@", p.Start))
		} else if p.Profile == profile {
			words = append(words, fmt.Sprint(p.Start))
		}
	}
	return strings.Join(words, " ")
}

func TestSmallPartitionsLeaveRoomForLargeOnes(t *testing.T) {
	order := Order(migtest.A100())
	assert.Equal(t, "1g.5gb", order[0].Profile)
	for profile, starts := range map[string]string{"1g.5gb": "0 1 2 3 6 4 5", "1g.10gb": "6 0 2 4", "2g.10gb": "0 2 4", "3g.20gb": "4 0"} {
		assert.Equal(t, starts, spelled(order, profile), profile)
	}
}

func TestBudgetCountsOnlyWhatSlicesDoNotBound(t *testing.T) {
	budget := NewBudget(migtest.A100())
	assert.Equal(t, Counters{"m0": 1, "m1": 1, "m2": 1, "m3": 1, "m4": 1, "m5": 1, "m6": 1, "m7": 1, "dec": 5, "jpeg": 1, "ofa": 1}, budget.Total)

	scarce := []device.Profile{{Name: "1g", ID: 7, Limit: 1, Width: 1, Starts: []int{0, 1}}}
	assert.Equal(t, Counters{"m1": 1, "p7": 1}, NewBudget(scarce).Cost(scarce[0].At(1)))
}

func TestLayoutsArePlacedOrRefused(t *testing.T) {
	mig := &device.MIG{Profiles: migtest.A100()}
	place := func(names string, staying ...device.Instance) string {
		placements, err := Place(strings.Fields(names), mig, staying)
		if err != nil {
			return err.Error()
		}
		return spelled(placements, "")
	}
	assert.Equal(t, "3g.20gb@4 2g.10gb@0 1g.5gb@2 1g.5gb@3", place("1g.5gb 1g.5gb 2g.10gb 3g.20gb"))
	assert.Equal(t, "4g.20gb@0 3g.20gb@4", place("3g.20gb 4g.20gb"))
	assert.Len(t, strings.Fields(place(strings.Repeat("1g.5gb ", 7))), 7)
	assert.Contains(t, place(strings.Repeat("1g.5gb ", 8)), "do not fit")
	assert.Contains(t, place("1g.5gb+me 1g.5gb+me"), "do not fit")
	assert.Contains(t, place("3g.40gb"), "it has no profile 3g.40gb, only [1g.5gb")

	small, _ := mig.Profile("1g.5gb")
	require.Equal(t, "3g.20gb@0 1g.5gb@6 1g.5gb@4", place("1g.5gb 1g.5gb 3g.20gb", device.Instance{Placement: small.At(5)}))
	assert.Equal(t, "3g.20gb@4", place("3g.20gb 4g.20gb", device.Instance{Placement: small.At(0)}))
}
