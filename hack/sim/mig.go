package sim

import (
	"fmt"
	"hash/fnv"
	"strings"
)

// hopper is the first architecture that switches MIG mode without a reset.
const hopper = 9

// shape is a GPU instance profile, as far as it is the same on every model.
// width is in memory slices, and starts has a bit for each placement.
type shape struct{ enum, id, slices, instances, width, starts int }

var shapes = [...]shape{
	{0, 19, 1, 7, 1, 0b1111111},
	{7, 20, 1, 1, 1, 0b1111111},
	{9, 15, 1, 4, 2, 0b1010101},
	{1, 14, 2, 3, 2, 0b10101},
	{2, 9, 3, 2, 4, 0b10001},
	{3, 5, 4, 1, 4, 0b1},
	{4, 0, 7, 1, 8, 0b1},
}

// profile is what a model puts into a shape. None of these models has encoders.
type profile struct {
	name                                                         string
	memoryMiB, multiprocessors, copyEngines, decoders, jpeg, ofa int
}

// profiles are by PCI device, in the order of shapes.
var profiles = map[int][len(shapes)]profile{
	models["A100"].PCIDevice: {
		{"1g.5gb", 4864, 14, 1, 0, 0, 0},
		{"1g.5gb+me", 4864, 14, 1, 1, 1, 1},
		{"1g.10gb", 9856, 14, 1, 1, 0, 0},
		{"2g.10gb", 9856, 28, 2, 1, 0, 0},
		{"3g.20gb", 19968, 42, 3, 2, 0, 0},
		{"4g.20gb", 19968, 56, 4, 2, 0, 0},
		{"7g.40gb", 40192, 98, 7, 5, 1, 1},
	},
	models["A100-80GB"].PCIDevice: {
		{"1g.10gb", 9728, 14, 1, 0, 0, 0},
		{"1g.10gb+me", 9728, 14, 1, 1, 1, 1},
		{"1g.20gb", 19968, 14, 1, 1, 0, 0},
		{"2g.20gb", 19968, 28, 2, 1, 0, 0},
		{"3g.40gb", 40192, 42, 3, 2, 0, 0},
		{"4g.40gb", 40192, 56, 4, 2, 0, 0},
		{"7g.80gb", 80384, 98, 7, 5, 1, 1},
	},
	models["H100"].PCIDevice: {
		{"1g.10gb", 9984, 16, 1, 1, 1, 0},
		{"1g.10gb+me", 9984, 16, 1, 1, 1, 1},
		{"1g.20gb", 20096, 26, 1, 1, 1, 0},
		{"2g.20gb", 20096, 32, 2, 2, 2, 0},
		{"3g.40gb", 40448, 60, 3, 3, 3, 0},
		{"4g.40gb", 40448, 64, 4, 4, 4, 0},
		{"7g.80gb", 81152, 132, 8, 7, 7, 1},
	},
}

// describeMIG gives the lines that read_profile in partition.c parses.
func (g GPU) describeMIG() string {
	table, ok := profiles[g.PCIDevice]
	if !ok || !g.MIGCapable {
		return ""
	}
	var lines strings.Builder
	if g.Architecture >= hopper {
		lines.WriteString("mig_without_reset=1\n")
	}
	for i, p := range table {
		s := shapes[i]
		fmt.Fprintf(&lines, "profile%d=%s %d %d %d %d %d %d %d %d %d %d %d\n", s.enum, p.name, s.id, s.slices, s.instances,
			p.multiprocessors, p.copyEngines, p.decoders, p.jpeg, p.ofa, p.memoryMiB, s.width, s.starts)
	}
	return lines.String()
}

// PartitionUUID predicts the UUID of the first compute instance in a GPU
// instance, such as "1g.5gb" at memory slice 3.
func (g GPU) PartitionUUID(profile string, start int) string {
	var id []byte
	hash := fnv.New64a()
	for range 2 {
		_, _ = fmt.Fprintf(hash, "0/%d/%s/%s", start, profile, g.UUID)
		id = hash.Sum(id)
	}
	return formatUUID("MIG", id)
}

// addCapabilities adds MIG's files in /proc, but for those of instances, which the library keeps.
func addCapabilities(files map[string]string, gpus []GPU) {
	const dir, gpuInstances, computeInstances = "proc/driver/nvidia/capabilities/", 15, 8
	files[dir+"mig/config"] = "DeviceFileMinor: 1\nDeviceFileMode: 256\nDeviceFileModify: 1\n"
	files[dir+"mig/monitor"] = "DeviceFileMinor: 2\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
	// The real table ends at 32 GPUs. A switch may take the minor after the last.
	minors := max(32, len(gpus)+1)
	for _, gpu := range gpus {
		files[fmt.Sprintf("%sgpu%d/mig/", dir, gpu.Minor)] = ""
		minors = max(minors, gpu.Minor+1)
	}
	table, next := []byte("config 1\nmonitor 2\n"), 3
	for minor := range minors {
		for gi := range gpuInstances {
			table = fmt.Appendf(table, "gpu%d/gi%d/access %d\n", minor, gi, next)
			for ci := range computeInstances {
				table = fmt.Appendf(table, "gpu%d/gi%d/ci%d/access %d\n", minor, gi, ci, next+1+ci)
			}
			next += 1 + computeInstances
		}
	}
	files["proc/driver/nvidia-caps/mig-minors"] = string(table)
}
