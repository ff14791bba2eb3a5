package device

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	// ChannelDriver is the DRA driver name under which IMEX channels are offered. It is NVIDIA's.
	ChannelDriver = "compute-domain.nvidia.com"
	// ChannelDir has the channels' device nodes.
	ChannelDir = "/dev/nvidia-caps-imex-channels"

	slotPrefix = "imex-"
)

// SlotName names one of a node's interchangeable devices for channels. A slot says nothing of which channel its claim gets.
func SlotName(index int) string { return fmt.Sprint(slotPrefix, index) }

// IsSlot reports whether a named device is one of those.
func IsSlot(device string) bool { return strings.HasPrefix(device, slotPrefix) }

// Channel is what a slot was prepared with: an IMEX channel of a ComputeDomain in the claim's namespace.
type Channel struct {
	// Number is 0 on a node with no clique, which has no channel to give.
	Number int `json:"number"`
	// All gives every other channel too.
	All       bool   `json:"all,omitempty"`
	Domain    string `json:"domain"`
	DomainUID string `json:"domainUID"`
	// Ref names one of the domain's spec.channels, and is empty for its spec.channel.
	Ref string `json:"channelRef,omitempty"`
}

func (c Channel) String() string {
	switch {
	case c.Number == 0:
		return "no channel"
	case c.All:
		return "all channels"
	}
	return fmt.Sprint("channel ", c.Number)
}

// Clique returns the ID of the NVLink clique that the node's GPUs are in, or "" if they are in none.
func (inv Inventory) Clique() (string, error) {
	var ids []string
	for _, card := range inv.GPUs {
		if card.Clique != "" && !slices.Contains(ids, card.Clique) {
			ids = append(ids, card.Clique)
		}
	}
	switch unready, waits := inv.Find(func(card GPU) bool { return card.Unready != "" }); {
	case len(ids) == 1:
		return ids[0], nil
	case len(ids) > 1:
		return "", fmt.Errorf("the node's GPUs are in different NVLink cliques, %s; see the fabric's state in nvidia-smi -q", strings.Join(ids, " and "))
	case waits:
		return "", Transient(fmt.Errorf("the NVLink clique of %s is not known: %s", unready.Name, unready.Unready))
	case len(inv.Present()) == 0:
		return "", Transient(errors.New("the node's NVLink clique is not known, as no GPU answers"))
	}
	return "", nil
}

// Peers are the IMEX daemons of one clique, as one of them sees it. The zero value stands for no daemon.
type Peers struct {
	Clique string `json:"clique"`
	// Addresses has an entry for each node that the clique may have, which is empty while that index is unused.
	Addresses []string `json:"addresses"`
	// Index is this node's.
	Index int `json:"index"`
}

// IMEX is the state of a node's IMEX daemon.
type IMEX struct {
	// Channels is how many the kernel module has.
	Channels int
	// Peers and Started are set for a daemon that gpugraft runs. Its clique may no longer be that of the GPUs.
	Peers   Peers
	Started time.Time
	// Err says why it would not serve a new job.
	Err error
}
