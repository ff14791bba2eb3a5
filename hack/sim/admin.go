package sim

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
)

// Partition is a GPU instance.
type Partition struct {
	Profile   string
	Start, GI int
	// UUIDs are those of its compute instances, in the order of their IDs.
	UUIDs []string
}

// GPUState is a card's present settings. The numbers are NVML's and nvidia-smi's.
type GPUState struct {
	MIGEnabled, Persistent        bool
	Minor, ComputeMode, TimeSlice int
	// PowerLimit is in milliwatts and LockedClock in MHz. Each is 0 for the default.
	PowerLimit, LockedClock int
	ECCErrors               int
}

type card struct {
	GPUState
	Switched, Open bool
	Partitions     []Partition
}

func (k *Kernel) admin(gpu int, args ...string) (string, error) {
	if gpu < 0 || gpu >= len(k.GPUs) {
		return "", fmt.Errorf("there is no GPU %d", gpu)
	}
	return k.machine().Admin(append([]string{strconv.Itoa(gpu)}, args...)...)
}

func (k *Kernel) change(gpu int, args ...string) error {
	_, err := k.admin(gpu, args...)
	return err
}

func (k *Kernel) card(gpu int) (card, error) {
	var c card
	text, err := k.admin(gpu, "show")
	if err == nil {
		err = json.Unmarshal([]byte(text), &c)
	}
	return c, err
}

// presentGPUs returns the cards with the minors that switches of MIG mode have given them.
func (k *Kernel) presentGPUs() ([]GPU, error) {
	gpus := slices.Clone(k.GPUs)
	for i := range gpus {
		if _, err := os.Stat(filepath.Join(k.StateDir(), fmt.Sprint("cards/gpu", i))); os.IsNotExist(err) {
			continue
		}
		c, err := k.card(i)
		if err != nil {
			return nil, err
		}
		if c.Switched {
			gpus[i].Minor = c.Minor
		}
	}
	return gpus, nil
}

// State returns the settings of the card with the given index.
func (k *Kernel) State(gpu int) (GPUState, error) {
	c, err := k.card(gpu)
	return c.GPUState, err
}

// IsOpen reports whether a process has a card open, so that it could not be reset.
func (k *Kernel) IsOpen(gpu int) (bool, error) {
	c, err := k.card(gpu)
	return c.Open, err
}

// Partitions returns a card's GPU instances, sorted by Start.
func (k *Kernel) Partitions(gpu int) ([]Partition, error) {
	c, err := k.card(gpu)
	slices.SortFunc(c.Partitions, func(a, b Partition) int { return a.Start - b.Start })
	return c.Partitions, err
}

// AddPartition makes a GPU instance on a card in MIG mode, as an administrator would. It gets compute
// instances of the given sizes: with none given, one over all of it, and with a single 0, none.
func (k *Kernel) AddPartition(gpu int, profile string, start int, computeSlices ...int) error {
	args := []string{"add-partition", profile, strconv.Itoa(start)}
	for _, size := range computeSlices {
		args = append(args, strconv.Itoa(size))
	}
	return k.change(gpu, args...)
}

// Wipe destroys all of a card's instances, and ends the processes on them.
func (k *Kernel) Wipe(gpu int) error { return k.change(gpu, "wipe") }

// Configure sets a card's compute mode and time slice, as an administrator would.
func (k *Kernel) Configure(gpu, computeMode, timeSlice int) error {
	if min(computeMode, timeSlice) < 0 || max(computeMode, timeSlice) > 3 {
		return fmt.Errorf("compute mode %d and time slice %d must be from 0 to 3", computeMode, timeSlice)
	}
	return k.change(gpu, "configure", strconv.Itoa(computeMode), strconv.Itoa(timeSlice))
}

// SetPower sets a card's PowerLimit and LockedClock, as an administrator would.
func (k *Kernel) SetPower(gpu, powerLimit, lockedClock int) error {
	return k.change(gpu, "set-power", strconv.Itoa(powerLimit), strconv.Itoa(lockedClock))
}

// AddProcess lists a compute process on a partition, or with an empty migUUID on the whole card.
func (k *Kernel) AddProcess(gpu int, migUUID string, pid int) (remove func() error, err error) {
	serial, err := k.admin(gpu, "add-process", migUUID, strconv.Itoa(pid))
	if err != nil {
		return nil, err
	}
	return func() error { return k.change(gpu, "remove-process", serial) }, nil
}

// RaiseXID sends an event. With needsReset, the card's recovery action becomes a reset.
func (k *Kernel) RaiseXID(gpu, xid int, needsReset bool) error {
	return k.change(gpu, "xid", strconv.Itoa(xid), strconv.FormatBool(needsReset))
}

// SetRecoveryAction takes NVML's number, such as 2 for a reboot. It sends no event.
func (k *Kernel) SetRecoveryAction(gpu, action int) error {
	return k.change(gpu, "recovery-action", strconv.Itoa(action))
}

// RaiseECC sends the event of a double-bit error, and counts the error.
func (k *Kernel) RaiseECC(gpu int) error { return k.change(gpu, "ecc") }

// Lose makes a card fall off the bus, with no event.
func (k *Kernel) Lose(gpu int) error { return k.change(gpu, "lose") }

// Reset undoes RaiseXID, RaiseECC and Lose. Instances and settings stay.
func (k *Kernel) Reset(gpu int) error { return k.change(gpu, "reset") }
