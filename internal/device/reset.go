package device

import (
	"fmt"
	"strings"
)

// RecoveryAction is what ends a GPU's fault, where that is known.
type RecoveryAction string

// The actions.
const (
	ResetGPU   RecoveryAction = "reset"
	RebootNode RecoveryAction = "reboot"
)

// AwaitsReset reports whether a reset is due, or has to be finished. A quarantine leaves the card to its operator.
func (g GPU) AwaitsReset() bool {
	return g.Resetting || g.RecoveryAction == ResetGPU && g.Quarantine.Kind == ""
}

// Setup is what a reset takes from a card.
type Setup struct {
	// Instances are the hand-made ones.
	Instances []Instance `json:"instances,omitempty"`
	// Settings has those that could be read, by their names in the journal.
	Settings map[string]int `json:"settings,omitempty"`
}

// ResetRequest is what the hardware needs of the one who has a GPU reset.
type ResetRequest struct {
	// Automatic is set unless an operator has asked. A GPU gets one such reset a day.
	Automatic bool
	// Unclaimed returns a *HeldError while a claim has the GPU.
	Unclaimed func() error
	Demand    Demand
	// Done is called between the reset and the self-test, and Tested before the GPU is offered again.
	Done, Tested func()
}

// HeldError says that a GPU has not been reset, because it is in use. It may be unable to name anything.
type HeldError struct {
	Claims    []string
	Processes []Process
	// Containers names those that are known, by their IDs.
	Containers map[string]string
}

// maxNamed keeps the message within an Event's size.
const maxNamed = 8

func (e *HeldError) Error() string {
	var names []string
	for _, claim := range e.Claims {
		names = append(names, "the claim "+claim)
	}
	for _, p := range e.Processes {
		name := fmt.Sprintf("process %d (%q)", p.PID, p.Command)
		if container, known := e.Containers[p.ContainerID]; known {
			name += " of " + container
		} else if p.ContainerID != "" {
			name += fmt.Sprintf(" of the container %.13s", p.ContainerID)
		}
		names = append(names, name)
	}
	switch {
	case len(names) == 0:
		return "it is in use, and no process has its device node open; nvidia_drm, Fabric Manager or nvidia-persistenced may hold it"
	case len(names) > maxNamed:
		names = append(names[:maxNamed], fmt.Sprint(len(names)-maxNamed, " more"))
	}
	return "it is held by " + strings.Join(names, ", ")
}
