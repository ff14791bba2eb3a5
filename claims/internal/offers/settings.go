package offers

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// maxPartitions is above what any card holds, and bounds the search for a layout.
	maxPartitions = 8
	maxShares     = 1000
)

var profileForm = regexp.MustCompile(`^[1-9]g\.[1-9][0-9]*gb([+-][a-z0-9.]+)?$`)

// Settings are the operator's choices of what to offer.
type Settings struct {
	// Profiles, unless empty, limits the partitions that are offered on demand.
	Profiles []string
	// Layouts serve where the cluster has no partitionable devices. The first that matches counts.
	Layouts []Layout
	// SwitchMode offers the cards that can be switched both whole and in parts.
	SwitchMode bool
	Shares     Shares
	// Enforced is set where shares are held to their memory.
	Enforced bool
	// Evict makes a fault's taint NoExecute.
	Evict    bool
	Excluded []device.Selector
}

// ParseProfile checks the form of a profile's name.
func ParseProfile(text string) (string, error) {
	name := strings.ToLower(strings.TrimSpace(text))
	if !profileForm.MatchString(name) {
		return "", fmt.Errorf("%q is not a MIG profile, such as 1g.5gb or 1g.10gb+me", text)
	}
	return name, nil
}

// Layout is the partitions that each card of a model is to have.
type Layout struct {
	Model string
	// Profiles has a name for each partition.
	Profiles []string
}

// ParseLayout reads "A100 80GB=1g.10gb:2,3g.40gb:1".
func ParseLayout(text string) (Layout, error) {
	model, list, _ := strings.Cut(text, "=")
	layout := Layout{Model: strings.TrimSpace(model)}
	if len(words(model)) == 0 || strings.TrimSpace(list) == "" {
		return Layout{}, fmt.Errorf("%q must be MODEL=PROFILE:COUNT,..., such as A100 80GB=1g.10gb:2,3g.40gb:1", text)
	}
	for part := range strings.SplitSeq(list, ",") {
		name, number, _ := strings.Cut(part, ":")
		profile, err := ParseProfile(name)
		if err != nil {
			return Layout{}, err
		}
		count, err := strconv.Atoi(strings.TrimSpace(number))
		if err != nil || count < 0 || count > maxPartitions-len(layout.Profiles) {
			return Layout{}, fmt.Errorf("%q needs a count, and a layout can have %d partitions in all", part, maxPartitions)
		}
		layout.Profiles = append(layout.Profiles, slices.Repeat([]string{profile}, count)...)
	}
	return layout, nil
}

func words(name string) []string {
	return strings.Fields(strings.NewReplacer("-", " ", "_", " ").Replace(strings.ToLower(name)))
}

// matches wants each word of the model in the product's name, so that A10 is no A100.
func (l Layout) matches(gpu device.GPU) bool {
	return !slices.ContainsFunc(words(l.Model), func(word string) bool { return !slices.Contains(words(gpu.ProductName), word) })
}

// Shares says how claims can share a device. The zero value is not at all.
type Shares struct {
	ByMemory bool
	Count    int
}

// ParseShares reads "memory", a count, or nothing.
func ParseShares(text string) (Shares, error) {
	switch count, err := strconv.Atoi(strings.TrimSpace(text)); {
	case text == "":
		return Shares{}, nil
	case strings.EqualFold(strings.TrimSpace(text), "memory"):
		return Shares{ByMemory: true}, nil
	case err != nil || count < 2 || count > maxShares:
		return Shares{}, fmt.Errorf(`%q must be "memory", or a number of shares from 2 to %d`, text, maxShares)
	default:
		return Shares{Count: count}, nil
	}
}
