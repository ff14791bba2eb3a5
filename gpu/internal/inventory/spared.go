package inventory

import (
	"fmt"
	"slices"

	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
)

// stamps returns a text for each card, by PCI address, that changes with its minor or its partitions.
func (sc *Scanner) stamps(s *Snapshot) map[string]string {
	stamps := map[string]string{}
	for address, minor := range s.minors {
		stamps[address] = fmt.Sprint(minor, kernel.PartitionsOf(sc.opts.HostRoot, minor), sc.opts.Journal.Touched(journal.ModeKey(device.NameAt(address))))
	}
	return stamps
}

// unchangedSpared returns the spared cards that a scan has no need to open. It has to look at
// each once for every loading of the module, and again when its minor or its partitions have changed.
func (sc *Scanner) unchangedSpared(next *Snapshot, stamps map[string]string) []device.GPU {
	last, switching := sc.cards.Snapshot(), sc.opts.Journal.Switching()
	return slices.DeleteFunc(sc.nvml.spared(), func(card device.GPU) bool {
		stamp, bound := stamps[card.PCIAddress]
		known, answers := last.cards[card.UUID]
		// A card that has come back from VFIO has to answer once.
		return !bound || !last.Kernel.SameLoad(next.Kernel) || answers && known.stamp != stamp || card.VFIO.Rebound && !slices.Contains(switching, card.Name)
	})
}

// addHidden appends the hidden cards as they were last seen, and gives the
// others the indexes that they have when none is hidden.
func (sc *Scanner) addHidden(cards []probe.Card, hidden []device.GPU) []probe.Card {
	slices.SortFunc(hidden, func(a, b device.GPU) int { return a.Index - b.Index })
	for i := range cards {
		for _, card := range hidden {
			if card.Index <= cards[i].Index {
				cards[i].Index++
			}
		}
	}
	for _, card := range hidden {
		if known, answers := sc.cards.Snapshot().cards[card.UUID]; answers {
			known.Unready = "" // No scan would see that end.
			cards = append(cards, known.Card)
		}
	}
	return cards
}
