package inventory

import (
	"context"
	"fmt"
	"maps"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// minorsLimit is how long a container's start may wait for the minors.
const minorsLimit = 500 * time.Millisecond

// minors is one reading of the cards' minor numbers, by PCI address. The module gives the
// lowest free one to a card that is bound anew, as after anyone's reset or switch of MIG mode.
type minors struct {
	began time.Time
	of    map[string]int
}

// ReadMinors returns them by PCI address. It can wait for as long as the module takes to make a partition.
func (c *Cards) ReadMinors() map[string]int {
	_, of := c.readCards()
	return of
}

func (c *Cards) readCards() ([]kernel.Card, map[string]int) {
	next := &minors{began: time.Now(), of: map[string]int{}}
	bound := kernel.Cards(c.opts.HostRoot)
	for _, card := range bound {
		next.of[card.PCIAddress] = card.Minor
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := c.minors.Load(); next.began.After(last.began) {
		if c.minors.Store(next); !maps.Equal(last.of, next.of) {
			c.Changes.Notify()
		}
	}
	return bound, next.of
}

// Minor answers from memory.
func (c *Cards) Minor(card device.GPU) int {
	if minor, listed := c.minors.Load().of[card.PCIAddress]; listed {
		return minor
	}
	return card.Minor
}

// Live returns the card that a device is on, with the minor that it has now. It
// answers from memory, except in the second after the other instance has switched that card.
func (c *Cards) Live(s *Snapshot, d device.Device) (device.GPU, error) {
	card, err := s.CardOf(d)
	if err != nil {
		return device.GPU{}, err
	}
	now := *c.minors.Load()
	if c.switchedAt(card).After(now.began) {
		now.of, err = deadline.Run(context.Background(), minorsLimit, func(context.Context) (map[string]int, error) { return c.ReadMinors(), nil })
		if err != nil {
			return device.GPU{}, device.Transient(fmt.Errorf("read the minor number of %s after a switch of its MIG mode: %w", card.Name, err))
		}
	}
	if minor, listed := now.of[card.PCIAddress]; listed {
		card.Minor = minor
	} else if _, was := s.minors[card.PCIAddress]; was {
		return device.GPU{}, device.Transient(fmt.Errorf("%s is not bound to the NVIDIA driver at present, so its device node may be another GPU's", card.Name))
	}
	return card, nil
}
