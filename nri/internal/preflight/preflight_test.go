package preflight

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpugraft/gpugraft/internal/device"
)

func TestR4WaitIsBounded(t *testing.T) {
	began := time.Now()
	ending := func(name string, end time.Duration) stop {
		return stop{device.Pod{Name: name}, began.Add(end)}
	}
	for name, c := range map[string]struct {
		stops func(elapsed time.Duration) []stop
		want  time.Duration
	}{
		"no stop":               {func(time.Duration) []stop { return nil }, 0},
		"a short stop":          {func(time.Duration) []stop { return []stop{ending("a", 2*time.Second)} }, 0},
		"a long stop":           {func(time.Duration) []stop { return []stop{ending("a", 20*time.Minute)} }, 20*time.Minute - harmlessStop},
		"past the cap":          {func(time.Duration) []stop { return []stop{ending("a", 48*time.Hour)} }, time.Hour},
		"an unkillable process": {func(time.Duration) []stop { return []stop{ending("a", -time.Hour)} }, patience},
		"endless stops": {func(elapsed time.Duration) []stop {
			return []stop{ending(fmt.Sprint(elapsed/(10*time.Second)), elapsed+20*time.Second)}
		}, 9*time.Second + patience},
	} {
		var wait stopWait
		elapsed := time.Duration(0)
		for ; elapsed < 2*time.Hour; elapsed += time.Second {
			if _, blocked := wait.blocker(c.stops(elapsed), began.Add(elapsed), time.Hour); !blocked {
				break
			}
		}
		assert.Equal(t, c.want, elapsed, name)
	}
}

func TestBlameFallsOnTheNamespaceThatHasTheMost(t *testing.T) {
	var pods, containers []object
	add := func(namespace, name string, count, size int) {
		pod := device.Pod{Namespace: namespace, Name: name, UID: name}
		pods, containers = append(pods, object{pod, 1 << 10}), append(containers, slices.Repeat([]object{{pod, size}}, count)...)
	}
	add("honest", "largest", 1, 1800<<10)
	add("greedy", "first", 1, 1700<<10)
	add("greedy", "second", 1, 1600<<10)
	assert.Equal(t, []Obstacle{{Pod: device.Pod{Namespace: "greedy", Name: "first", UID: "first"}, Size: 1701 << 10}}, obstacles(pods, containers))
}
