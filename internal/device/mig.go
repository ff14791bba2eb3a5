package device

import "slices"

// MIG describes how a card can be partitioned, and how it is.
type MIG struct {
	Enabled bool `json:"enabled"`
	// Switchable cards change their mode with no reset.
	Switchable bool       `json:"switchable"`
	Profiles   []Profile  `json:"profiles"`
	Instances  []Instance `json:"instances,omitempty"`
}

// Profile is a kind of GPU instance.
type Profile struct {
	// Name is such as "1g.5gb" or "1g.5gb+me".
	Name string `json:"name"`
	// ID is NVML's, and Limit the number of instances that a card can have.
	ID    int `json:"id"`
	Limit int `json:"limit"`
	// An instance takes Width memory slices, from one of the Starts.
	Width  int   `json:"width"`
	Starts []int `json:"starts"`

	MemoryBytes     uint64 `json:"memoryBytes"`
	ComputeSlices   int    `json:"computeSlices"`
	Multiprocessors int    `json:"multiprocessors"`
	CopyEngines     int    `json:"copyEngines"`
	Decoders        int    `json:"decoders"`
	Encoders        int    `json:"encoders"`
	JPEGEngines     int    `json:"jpegEngines"`
	OFAEngines      int    `json:"ofaEngines"`
}

// Profile returns the profile of a name.
func (m *MIG) Profile(name string) (Profile, bool) {
	if m == nil {
		return Profile{}, false
	}
	return first(m.Profiles, func(p Profile) bool { return p.Name == name })
}

// HandMade returns the instances that gpugraft did not make.
func (m *MIG) HandMade() []Instance {
	if m == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(m.Instances), func(i Instance) bool { return i.Own })
}

// Placement is where a GPU instance is, or could be.
type Placement struct {
	Profile string `json:"profile"`
	Start   int    `json:"start"`
	Width   int    `json:"width"`
}

// At returns one of a profile's placements.
func (p Profile) At(start int) Placement {
	return Placement{Profile: p.Name, Start: start, Width: p.Width}
}

// Overlaps reports whether two placements have a memory slice in common.
func (p Placement) Overlaps(other Placement) bool {
	return p.Start < other.Start+other.Width && other.Start < p.Start+p.Width
}

// Instance is a GPU instance that exists.
type Instance struct {
	Placement
	// ID is reused, also for another placement.
	ID int `json:"id"`
	// Own is set if gpugraft made it.
	Own bool `json:"own"`
	// Parts are its compute instances. Only those can be given to a container.
	Parts []Part `json:"parts"`
}

// Part is a compute instance.
type Part struct {
	ID   int    `json:"id"`
	UUID string `json:"uuid"`
	// Slices is 0 for one that spans its GPU instance, and else its compute slices.
	Slices          int `json:"slices,omitempty"`
	Multiprocessors int `json:"multiprocessors"`
}
