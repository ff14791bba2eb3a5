// Package checkpoint reads which devices the kubelet has allocated to containers' limits.
//
// The file is the only source that has pods' UIDs and init containers, and that no pod can write.
// The kubelet replaces it before it creates a container, and leaves ended pods in it for a while.
package checkpoint

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpugraft/gpugraft/internal/device"
)

// Dir has the checkpoint and the device plugins' sockets. It does not follow the kubelet's root folder.
const Dir = "/var/lib/kubelet/device-plugins"

// Entry is what one limit of one container was allocated.
type Entry struct {
	PodUID, ContainerName, ResourceName string
	// DeviceIDs is keyed by NUMA node.
	DeviceIDs map[string][]string
	// AllocResp is the plugin's answer, in protobuf.
	AllocResp []byte
}

// IDs returns the devices in order.
func (e Entry) IDs() []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(slices.Collect(maps.Values(e.DeviceIDs))...))))
}

// Own reports whether gpugraft gave the answer, and not another device plugin.
func (e Entry) Own() bool { return bytes.Contains(e.AllocResp, []byte(device.AllocationGuardPath)) }

// Entries are in the order of their pods, containers and resources.
type Entries []Entry

// Read takes the place where this process sees the node's root. A kubelet with no checkpoint has allocated nothing.
func Read(hostRoot string) (Entries, error) {
	var checkpoint struct {
		Data struct{ PodDeviceEntries Entries }
	}
	data, err := os.ReadFile(filepath.Join(hostRoot, Dir, "kubelet_internal_checkpoint"))
	if err == nil {
		err = json.Unmarshal(data, &checkpoint)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the kubelet's checkpoint of devices: %w", err)
	}
	return slices.SortedFunc(slices.Values(checkpoint.Data.PodDeviceEntries), func(a, b Entry) int {
		return cmp.Or(cmp.Compare(a.PodUID, b.PodUID), cmp.Compare(a.ContainerName, b.ContainerName), cmp.Compare(a.ResourceName, b.ResourceName))
	}), nil
}

// Of returns a pod's allocation from gpugraft.
func (all Entries) Of(podUID string) Entries {
	return slices.DeleteFunc(slices.Clone(all), func(e Entry) bool { return e.PodUID != podUID || !e.Own() })
}

// Digest tells one allocation from another. A static pod keeps its UID when it is allocated anew.
func (all Entries) Digest() string {
	hash := sha256.New()
	for _, e := range all {
		_, _ = fmt.Fprintln(hash, e.ContainerName, e.ResourceName, e.IDs())
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}
