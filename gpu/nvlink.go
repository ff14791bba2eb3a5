package gpu

import (
	"cmp"

	"github.com/gpugraft/gpugraft/gpu/internal/probe"
)

// groupByNVLink gives the cards that links join one name: the first of their PCI
// addresses, or that of the switches. A card with no link gets none.
func groupByNVLink(cards []probe.Card) {
	parent := map[string]string{}
	root := func(end string) string {
		for parent[end] != "" {
			end = parent[end]
		}
		return end
	}
	for _, card := range cards {
		for _, far := range card.Links {
			a, b := root(card.PCIAddress), root(far)
			if b == probe.NVSwitch || a != probe.NVSwitch && cmp.Less(b, a) {
				a, b = b, a
			}
			if a != b {
				parent[b] = a
			}
		}
	}
	for i, card := range cards {
		if len(card.Links) > 0 {
			cards[i].NVLinkGroup = root(card.PCIAddress)
		}
	}
}
