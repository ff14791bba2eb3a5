// Package status is the account of a node that `gpugraft status` gives.
// Programs read its JSON, so that only gains fields.
package status

import "github.com/gpugraft/gpugraft/internal/device"

// Node is one instance's view.
type Node struct {
	Node          string `json:"node"`
	Version       string `json:"version"`
	DriverVersion string `json:"driverVersion,omitempty"`
	// Problems are the reasons why it is not ready.
	Problems []string `json:"problems,omitempty"`
	// WatchPaused says why the GPUs are let go of, so that no fault is noticed.
	WatchPaused string `json:"watchPaused,omitempty"`
	// Leading is false for the second instance of a rollout, which does not know what is offered.
	Leading bool  `json:"leading"`
	GPUs    []GPU `json:"gpus"`
	// IMEX is set where compute domains are on.
	IMEX *IMEX `json:"imex,omitempty"`
}

// IMEX is the node's part in compute domains.
type IMEX struct {
	Clique string `json:"clique,omitempty"`
	// Problem says why it would not serve a new pod.
	Problem  string    `json:"problem,omitempty"`
	Channels []Channel `json:"channels,omitempty"`
}

// Channel is one claim's.
type Channel struct {
	device.Channel
	Claim Claim `json:"claim"`
}

// GPU is one card.
type GPU struct {
	Name        string `json:"name"`
	Index       int    `json:"index"`
	UUID        string `json:"uuid"`
	PCIAddress  string `json:"pciAddress"`
	ProductName string `json:"productName"`
	MIGEnabled  bool   `json:"migEnabled"`
	// VFIO is set while it is bound to a VFIO driver. Unless gpugraft has rebound it, its Index is then -1.
	VFIO bool `json:"vfio,omitempty"`

	Healthy    bool         `json:"healthy"`
	Fault      device.Fault `json:"fault,omitzero"`
	Quarantine device.Fault `json:"quarantine,omitzero"`
	Excluded   bool         `json:"excluded,omitempty"`
	// RecoveryAction is "reset" or "reboot", if it is known what ends the Fault.
	RecoveryAction device.RecoveryAction `json:"recoveryAction,omitempty"`
	// Unwatched says why a fault would go unnoticed. Healthy then says only that none is known.
	Unwatched string `json:"unwatched,omitempty"`
	// Unready says why CUDA cannot start on it yet.
	Unready string `json:"unready,omitempty"`
	// Offered counts its published devices, and Shortfall says why they are not more.
	Offered   int    `json:"offered"`
	Shortfall string `json:"shortfall,omitempty"`

	// Claims have the whole card, or its monitor.
	Claims     []Claim     `json:"claims,omitempty"`
	Partitions []Partition `json:"partitions,omitempty"`
}

// Partition is one that exists, or that a claim was prepared with.
type Partition struct {
	Name     string `json:"name"`
	UUID     string `json:"uuid,omitempty"`
	Profile  string `json:"profile"`
	HandMade bool   `json:"handMade"`
	// Lost is set if it has been destroyed under its claim.
	Lost   bool    `json:"lost,omitempty"`
	Claims []Claim `json:"claims,omitempty"`
}

// Claim is one request's hold on a device.
type Claim struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Request   string `json:"request"`
	// State is "prepared", "preparing", or "gone" where only containers are left.
	State       string `json:"state"`
	AdminAccess bool   `json:"adminAccess,omitempty"`
	Shared      bool   `json:"shared,omitempty"`
	TimeSlice   string `json:"timeSlice,omitempty"`
	MPS         bool   `json:"mps,omitempty"`

	Power device.PowerSettings `json:"power,omitzero"`

	Containers []Container `json:"containers,omitempty"`
}

// Container is a living one, in its claim's namespace.
type Container struct {
	Pod  string `json:"pod"`
	Name string `json:"name"`
	ID   string `json:"id"`
}
