package gpus

import (
	"cmp"
	"context"
	"maps"
	"strings"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
	"github.com/gpugraft/gpugraft/internal/device"
)

const monitorDriver = "monitor.gpugraft.io"

type counters map[string]int64

// take subtracts a cost, if all of it is there.
func (c counters) take(cost counters) bool {
	for name, amount := range cost {
		if c[name] < amount {
			return false
		}
	}
	c.subtract(cost)
	return true
}

func (c counters) subtract(cost counters) {
	for name, amount := range cost {
		c[name] -= amount
	}
}

// offer is a device that nobody holds. Equal ones are shared among cards, since a large cluster has a million.
type offer struct {
	profile string
	cost    counters
}

// card is what has been read of a GPU so far. Its devices and its counters come in any order.
type card struct {
	GPU
	left   counters
	offers []*offer
}

type pool struct {
	generation int64
	cards      map[string]*card
}

type reader struct {
	cluster.Cluster
	holds  map[cluster.Device][]cluster.Hold
	pools  map[string]*pool
	offers map[[2]string]*offer
}

func (l *List) addPublished(ctx context.Context, c cluster.Cluster) error {
	holds, all, err := c.Holds(ctx)
	if err != nil {
		return err
	}
	r := reader{c, holds, map[string]*pool{}, map[[2]string]*offer{}}
	if err := c.Slices(ctx, c.Driver, r.addSlice); err != nil {
		return err
	}
	err = c.Slices(ctx, monitorDriver, r.addMonitors)
	if !all {
		l.Namespace = c.Namespace
	}
	for _, p := range r.pools {
		for _, card := range p.cards {
			if card.countFree(); !all {
				card.Free = nil
			}
			l.GPUs = append(l.GPUs, card.GPU)
		}
	}
	return err
}

func (r reader) card(node, name string) *card {
	if r.pools[node] == nil {
		r.pools[node] = &pool{cards: map[string]*card{}}
	}
	cards := r.pools[node].cards
	if cards[name] == nil {
		cards[name] = &card{GPU: GPU{Node: node, Name: name, Health: "not offered", Free: &Free{}}, left: counters{}}
	}
	return cards[name]
}

// addSlice keeps only a pool's newest generation, as the scheduler does.
func (r reader) addSlice(slice *resourceapi.ResourceSlice) {
	node, generation := slice.Spec.Pool.Name, slice.Spec.Pool.Generation
	if known := r.pools[node]; known == nil || known.generation < generation {
		r.pools[node] = &pool{generation, map[string]*card{}}
	} else if known.generation > generation {
		return
	}
	for _, set := range slice.Spec.SharedCounters {
		left := r.card(node, set.Name).left
		for name, counter := range set.Counters {
			left[name] += counter.Value.Value()
		}
	}
	for i := range slice.Spec.Devices {
		r.addDevice(node, &slice.Spec.Devices[i])
	}
}

// addMonitors finds the cards that offer nothing.
func (r reader) addMonitors(slice *resourceapi.ResourceSlice) {
	for _, d := range slice.Spec.Devices {
		c := r.card(slice.Spec.Pool.Name, device.CardOf(d.Name))
		c.UUID, c.Model = r.Text(&d, "uuid"), r.Text(&d, "productName")
	}
}

func (r reader) addDevice(node string, d *resourceapi.Device) {
	name := device.CardOf(d.Name)
	c, profile := r.card(node, name), r.Text(d, "profile")
	// A card that is passed through has another UUID and another product name, which serve only where it has no other form.
	if c.Health = healthOf(d); device.IsVFIO(d.Name) {
		profile = device.VFIOProfile
	}
	if profile != device.VFIOProfile || c.UUID == "" {
		c.UUID, c.Model = cmp.Or(r.Text(d, "parentUUID"), r.Text(d, "uuid")), r.Text(d, "productName")
	}
	memory, shares := d.Capacity["memory"], d.Capacity["shares"]
	left := Free{MemoryBytes: memory.Value.Value(), Shares: shares.Value.Value()}
	c.MemoryBytes = max(c.MemoryBytes, left.MemoryBytes)

	holds := r.holds[cluster.Device{Driver: r.Driver, Pool: node, Name: d.Name}]
	for _, hold := range holds {
		memory, shares := hold.Result.ConsumedCapacity["memory"], hold.Result.ConsumedCapacity["shares"]
		c.Holders = append(c.Holders, Holder{Namespace: hold.Namespace, Claim: hold.Claim, Pods: hold.Pods, Profile: profile, MemoryBytes: memory.Value(), Shares: shares.Value()})
		left.MemoryBytes, left.Shares = left.MemoryBytes-memory.Value(), left.Shares-shares.Value()
	}
	o := r.offerOf([2]string{c.Model, strings.TrimPrefix(d.Name, name)}, profile, d)
	if len(holds) == 0 {
		c.offers = append(c.offers, o)
		return
	}
	switch c.left.subtract(o.cost); {
	case d.AllowMultipleAllocations == nil || !*d.AllowMultipleAllocations:
	case shares.Value.IsZero():
		c.Free.MemoryBytes = max(c.Free.MemoryBytes, left.MemoryBytes)
	default:
		c.Free.Shares += max(0, left.Shares)
	}
}

func (r reader) offerOf(key [2]string, profile string, d *resourceapi.Device) *offer {
	var cost map[string]resourceapi.Counter
	if len(d.ConsumesCounters) > 0 {
		cost = d.ConsumesCounters[0].Counters
	}
	if known := r.offers[key]; known != nil && known.profile == profile && maps.EqualFunc(known.cost, cost, func(a int64, b resourceapi.Counter) bool { return a == b.Value.Value() }) {
		return known
	}
	o := &offer{profile, counters{}}
	for name, counter := range cost {
		o.cost[name] = counter.Value.Value()
	}
	r.offers[key] = o
	return o
}

func healthOf(d *resourceapi.Device) string {
	for _, taint := range d.Taints {
		switch {
		case taint.Effect == resourceapi.DeviceTaintEffectNone:
		case taint.Key == "gpugraft.io/unhealthy":
			return "fault: " + taint.Value
		case taint.Key == "gpugraft.io/quarantined":
			return "quarantined"
		default:
			return "tainted: " + taint.Key
		}
	}
	return healthy
}

// countFree takes each profile's devices in the scheduler's order.
func (c *card) countFree() {
	if c.Health != healthy {
		c.Free = &Free{}
		return
	}
	left := map[string]counters{}
	for _, o := range c.offers {
		if left[o.profile] == nil {
			left[o.profile] = maps.Clone(c.left)
		}
		switch {
		case !left[o.profile].take(o.cost):
		case o.profile == "":
			c.Free.Whole = true
		case c.Free.Partitions == nil:
			c.Free.Partitions = map[string]int{o.profile: 1}
		default:
			c.Free.Partitions[o.profile]++
		}
	}
}
