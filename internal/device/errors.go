package device

import (
	"errors"
)

// ErrPassing marks a transient error: one that may clear with nobody's help.
var ErrPassing = errors.New("a passing condition")

// ErrPartlyPrepared marks the error of a Prepare that has changed the hardware before it failed.
var ErrPartlyPrepared = errors.New("the hardware has been changed in vain")

// ErrPartitionLost means that a prepared partition is no longer there.
var ErrPartitionLost = errors.New("the partition has been destroyed by another tool, or by a reset of its GPU")

// ErrOtherMode marks GPUs that are withheld for gpugraft's own pods of the other mode. The store keeps those from each other's devices.
var ErrOtherMode = errors.New("a pod has a GPU from the other mode")

type marked struct {
	error
	mark error
}

func (m marked) Unwrap() []error { return []error{m.error, m.mark} }

// Mark returns an error with the text of err, which errors.Is also takes for mark.
func Mark(err, mark error) error { return marked{err, mark} }

// Transient marks an error as ErrPassing.
func Transient(err error) error { return Mark(err, ErrPassing) }
