package device

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

var (
	selectorForm = regexp.MustCompile(`^(\d{1,3}|gpu-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|gpu-[0-9a-f]{4,8}(-[0-9a-f]{2}){2}-[0-7])$`)
	pciForm      = regexp.MustCompile(`^(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.([0-7]))?$`)
	nameForm     = regexp.MustCompile(`^gpu-[0-9a-f]{4,8}(-[0-9a-f]{2}){2}-[0-7](-|$)`)
)

// IsName reports whether a text is named as gpugraft names a GPU, or a device on one.
func IsName(text string) bool { return nameForm.MatchString(text) }

// IsForeign reports whether a device under this driver's name comes from
// NVIDIA's DRA driver. That one numbers its GPUs, where this one has PCI addresses.
func IsForeign(name string) bool {
	return strings.HasPrefix(name, "gpu-") && !IsName(name)
}

// ParsePCIAddress reads one in lower case. nvidia-smi gives the domain eight digits, and lspci may give it none.
func ParsePCIAddress(text string) (string, bool) {
	pci := pciForm.FindStringSubmatch(text)
	if pci == nil {
		return "", false
	}
	domain, _ := strconv.ParseUint("0"+pci[1], 16, 32)
	return fmt.Sprintf("%04x:%s.%s", domain, pci[2], cmp.Or(pci[3], "0")), true
}

// Selector names one GPU, by its index, UUID, device name or PCI address.
type Selector string

// ParseSelector takes any letter case, and PCI addresses as nvidia-smi and lspci print them.
func ParseSelector(text string) (Selector, error) {
	spelled := strings.ToLower(strings.TrimSpace(text))
	if address, ok := ParsePCIAddress(spelled); ok && strings.HasSuffix(address, ".0") {
		return Selector(address), nil
	}
	if !selectorForm.MatchString(spelled) {
		return "", fmt.Errorf("%.80q is not a GPU's index, UUID, device name or PCI address", text)
	}
	if index, err := strconv.Atoi(spelled); err == nil {
		spelled = strconv.Itoa(index)
	}
	return Selector(spelled), nil
}

// ParseSelectors reads a list with commas or spaces. It returns those that are valid even with an error.
func ParseSelectors(text string) (selectors []Selector, err error) {
	for word := range strings.FieldsSeq(strings.ReplaceAll(text, ",", " ")) {
		if selector, parseErr := ParseSelector(word); parseErr == nil {
			selectors = append(selectors, selector)
		} else if err == nil {
			err = parseErr
		}
	}
	return selectors, err
}

// Matches reports whether the selector names the GPU.
func (s Selector) Matches(gpu GPU) bool {
	name := string(s)
	return name == strconv.Itoa(gpu.Index) || name == gpu.Name || name == gpu.PCIAddress || strings.EqualFold(name, gpu.UUID)
}
