package device

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

var (
	selectorForm = regexp.MustCompile(`^(\d{1,3}|gpu-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|gpu-[0-9a-f]{4,8}(-[0-9a-f]{2}){2}-[0-7])$`)
	pciForm      = regexp.MustCompile(`^(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.0)?$`)
)

// Selector names one GPU, by its index, UUID, device name or PCI address.
type Selector string

// ParseSelector takes any letter case, and PCI addresses as nvidia-smi and lspci print them.
func ParseSelector(text string) (Selector, error) {
	spelled := strings.ToLower(strings.TrimSpace(text))
	if pci := pciForm.FindStringSubmatch(spelled); pci != nil {
		domain, _ := strconv.ParseUint("0"+pci[1], 16, 32)
		return Selector(fmt.Sprintf("%04x:%s.0", domain, pci[2])), nil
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
