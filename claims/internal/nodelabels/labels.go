// Package nodelabels gives a Node the labels of NVIDIA's GPU Feature Discovery, with the same names and values.
package nodelabels

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Keys matches the labels that gpugraft sets. The chart's policy has the same expression.
var Keys = regexp.MustCompile(`^nvidia[.]com/((gpu|mig-[a-z0-9.-]+)[.](product|count|memory|replicas|sharing-strategy|multiprocessors|slices[.][a-z]+|engines[.][a-z]+)|gpu[.](clique|compute[.][a-z]+|family|machine|mode)|cuda[.](driver|runtime)(-version)?[.][a-z]+|mig[.](capable|strategy)|mps[.]capable|gfd[.]timestamp)$`)

const (
	prefix       = "nvidia.com/"
	timestampKey = prefix + "gfd.timestamp"
)

// Node is all that the labels depend on.
type Node struct {
	Inventory device.Inventory
	Cards     []offers.Card
	Config    pluginconfig.Config
	Sysfs     fs.FS
}

type labels map[string]string

func (l labels) numbers(prefix string, values map[string]int) {
	for key, value := range values {
		l[prefix+key] = strconv.Itoa(value)
	}
}

// Labels has no timestamp. It describes the cards that answer, and that the operator has not left out.
func (n Node) Labels() map[string]string {
	n.Cards = slices.DeleteFunc(slices.Clone(n.Cards), func(card offers.Card) bool {
		_, present := n.Inventory.Card(card.Name)
		return card.Excluded || !present
	})
	if len(n.Cards) == 0 {
		return nil
	}
	machine, _ := fs.ReadFile(n.Sysfs, "class/dmi/id/product_name")
	l := labels{
		prefix + "gpu.machine": cmp.Or(sanitize(string(machine)), "unknown"),
		prefix + "gpu.mode":    n.mode(),
		prefix + "mig.capable": strconv.FormatBool(slices.ContainsFunc(n.Cards, func(card offers.Card) bool { return card.MIGCapable })),
		prefix + "mps.capable": strconv.FormatBool(n.Config.Sharing == pluginconfig.MPS),
	}
	if clique, _ := n.Inventory.Clique(); clique != "" {
		l[prefix+"gpu.clique"] = clique
	}
	l.versions(n.Inventory)
	n.describeGPUs(l)
	n.describePartitions(l)
	maps.DeleteFunc(l, func(key, value string) bool {
		return len(validation.IsQualifiedName(key))+len(validation.IsValidLabelValue(value)) > 0
	})
	return l
}

var unfit = regexp.MustCompile(`[^\w. -]`)

func sanitize(text string) string {
	return strings.Join(strings.Fields(unfit.ReplaceAllString(text, "")), "-")
}

func (n Node) mode() (mode string) {
	for i, card := range n.Cards {
		class, _ := fs.ReadFile(n.Sysfs, "bus/pci/devices/"+card.PCIAddress+"/class")
		own := map[string]string{"0x030000": "graphics", "0x030200": "compute"}[strings.TrimSpace(string(class))]
		if own == "" || i > 0 && own != mode {
			return "unknown"
		}
		mode = own
	}
	return mode
}

func (l labels) versions(inventory device.Inventory) {
	const driver, runtime = prefix + "cuda.driver", prefix + "cuda.runtime"
	major, rest, _ := strings.Cut(inventory.DriverVersion, ".")
	minor, revision, _ := strings.Cut(rest, ".")
	maps.Copy(l, labels{
		driver + ".major": major, driver + ".minor": minor, driver + ".rev": revision,
		driver + "-version.major": major, driver + "-version.minor": minor, driver + "-version.revision": revision, driver + "-version.full": inventory.DriverVersion,
	})
	if major, minor := inventory.CUDAVersion/1000, inventory.CUDAVersion%1000/10; major > 0 {
		l.numbers(runtime, map[string]int{".major": major, ".minor": minor, "-version.major": major, "-version.minor": minor})
		l[runtime+"-version.full"] = fmt.Sprint(major, ".", minor)
	}
}

// isWhole goes by the offer, so that a card whose mode is switched on demand keeps its labels.
func isWhole(card offers.Card) bool {
	return !card.InMIGMode() || slices.ContainsFunc(card.Devices, offers.Device.IsWhole)
}

// describeGPUs takes the model of the first card that can be had whole. NVIDIA's takes any of those.
func (n Node) describeGPUs(l labels) {
	const gpu = pluginconfig.GPU + "."
	card := n.Cards[max(0, slices.IndexFunc(n.Cards, isWhole))]
	count := len(slices.DeleteFunc(slices.Clone(n.Cards), func(other offers.Card) bool { return other.ProductName != card.ProductName }))
	if n.describe(l, pluginconfig.GPU, sanitize(card.ProductName), count); !isWhole(card) {
		l[gpu+"product"], l[gpu+"replicas"], l[gpu+"sharing-strategy"] = sanitize(card.ProductName), "0", pluginconfig.None
	}
	if card.MemoryBytes > 0 {
		l[gpu+"memory"] = fmt.Sprint(card.MemoryBytes >> 20)
	}
	var major, minor int
	if _, err := fmt.Sscanf(card.ComputeCapability, "%d.%d", &major, &minor); err == nil && major > 0 {
		l.numbers(gpu+"compute.", map[string]int{"major": major, "minor": minor})
		l[gpu+"family"] = family(major, minor)
	}
}

func family(major, minor int) string {
	switch {
	case major == 7 && minor >= 5:
		return "turing"
	case major == 8 && minor >= 9:
		return "ada-lovelace"
	}
	return cmp.Or(map[int]string{3: "kepler", 5: "maxwell", 6: "pascal", 7: "volta", 8: "ampere", 9: "hopper", 10: "blackwell", 12: "blackwell", 13: "rubin"}[major], "undefined")
}

func (n Node) describe(l labels, resource, product string, count int) {
	replicas, strategy := n.Config.Replicas[resource], pluginconfig.None
	if replicas > 0 {
		if strategy = n.Config.Sharing; !n.Config.Rename {
			product += "-SHARED"
		}
	}
	l[resource+".product"], l[resource+".sharing-strategy"] = product, strategy
	l.numbers(resource+".", map[string]int{"count": count, "replicas": max(1, replicas)})
}

// describePartitions leaves out those that are made on demand, which have no UUID in the offer.
func (n Node) describePartitions(l labels) {
	strategy := n.Config.Strategy(slices.ContainsFunc(n.Cards, func(card offers.Card) bool {
		return !isWhole(card) || slices.ContainsFunc(card.Devices, offers.Device.IsPartition)
	}))
	if strategy == pluginconfig.None {
		return
	}
	l[prefix+"mig.strategy"] = strategy
	counts, uniform := map[string]int{}, true
	for _, card := range n.Cards {
		existing := slices.DeleteFunc(slices.Clone(card.Devices), func(d offers.Device) bool { return !d.IsPartition() || d.UUID == "" })
		uniform = uniform && len(existing) > 0
		for _, d := range existing {
			resource := pluginconfig.MIGResource(d.Partition.ProfileName())
			counts[resource]++
			count := counts[resource]
			if strategy == pluginconfig.Single {
				resource = pluginconfig.GPU
			}
			n.describePartition(l, resource, card, d, count)
		}
	}
	if i := slices.IndexFunc(n.Cards, offers.Card.InMIGMode); strategy == pluginconfig.Single && i >= 0 && (!uniform || len(counts) > 1) {
		maps.DeleteFunc(l, func(key, _ string) bool { return ofPartition.MatchString(key) })
		l[pluginconfig.GPU+".product"], l[pluginconfig.GPU+".sharing-strategy"] = sanitize(n.Cards[i].ProductName)+"-MIG-INVALID", ""
		l.numbers(pluginconfig.GPU+".", map[string]int{"count": 0, "replicas": 0, "memory": 0})
	}
}

var ofPartition = regexp.MustCompile(`\.(multiprocessors$|slices\.|engines\.)`)

func (n Node) describePartition(l labels, resource string, card offers.Card, d offers.Device, count int) {
	n.describe(l, resource, sanitize(card.ProductName)+"-MIG-"+strings.ReplaceAll(d.Partition.ProfileName(), "+", "."), count)
	p, _ := card.MIG.Profile(d.Partition.Profile)
	l.numbers(resource+".", map[string]int{
		"memory": int(p.MemoryBytes >> 20), "multiprocessors": d.Multiprocessors, "slices.gi": p.ComputeSlices, "slices.ci": cmp.Or(d.Partition.Slices, p.ComputeSlices),
		"engines.copy": p.CopyEngines, "engines.decoder": p.Decoders, "engines.encoder": p.Encoders, "engines.jpeg": p.JPEGEngines, "engines.ofa": p.OFAEngines,
	})
}
