// Package config reads the opaque device config of claims and classes: the kinds
// of NVIDIA's DRA driver, and gpugraft's own. Every error names the field that is wrong.
package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation/field"
	strictjson "sigs.k8s.io/json"

	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	apiVersion = "resource.nvidia.com/v1beta1"
	kindGPU    = "GpuConfig"
	kindMIG    = "MigDeviceConfig"

	timeSlicing = "TimeSlicing"
	mps         = "MPS"

	// maxQuantityLength keeps absurd exponents away from the quantity parser.
	maxQuantityLength = 24
)

type header struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
}

// Config is one block of parameters.
type Config struct {
	header
	Sharing *sharing `json:"sharing"`

	// These are set for gpugraft's own kind.
	options device.Options
	power   device.PowerSettings
	// vfio is set for a VfioDeviceConfig.
	vfio device.VFIOUse
}

type sharing struct {
	Strategy    string `json:"strategy"`
	TimeSlicing *struct {
		Interval *string `json:"interval"`
	} `json:"timeSlicingConfig"`
	MPS *mpsConfig `json:"mpsConfig"`
}

// The quantities stay raw, since their own decoder's errors name no field.
type mpsConfig struct {
	ThreadPercentage *int                       `json:"defaultActiveThreadPercentage"`
	MemoryLimit      json.RawMessage            `json:"defaultPinnedDeviceMemoryLimit"`
	PerDeviceLimit   map[string]json.RawMessage `json:"defaultPerDevicePinnedMemoryLimit"`
	MultiUser        *bool                      `json:"multiUser"`
}

var (
	sharingPath   = field.NewPath("sharing")
	strategyPath  = sharingPath.Child("strategy")
	slicingPath   = sharingPath.Child("timeSlicingConfig")
	mpsPath       = sharingPath.Child("mpsConfig")
	perDevicePath = mpsPath.Child("defaultPerDevicePinnedMemoryLimit")
)

// decode reads one block strictly, and checks all that needs no hardware.
func decode(raw []byte) (Config, error) {
	var config Config
	if len(raw) > 0 {
		if err := strictjson.UnmarshalCaseSensitivePreserveInts(raw, &config.header); err != nil {
			return Config{}, inUsersTerms(err)
		}
	}
	// The header comes first: under an unknown kind, every field is unknown.
	versions, kinds := []string{apiVersion, ownAPIVersion}, []string{kindGPU, kindMIG, kindVFIO}
	if config.APIVersion == ownAPIVersion || config.APIVersion != apiVersion && config.Kind == kindClaim {
		versions, kinds = []string{ownAPIVersion}, []string{kindClaim}
	} else if config.Kind == kindClaim {
		return Config{}, field.Invalid(field.NewPath("apiVersion"), config.APIVersion, "a ClaimConfig takes "+ownAPIVersion)
	}
	err := join(oneOf(field.NewPath("apiVersion"), config.APIVersion, versions...), oneOf(field.NewPath("kind"), config.Kind, kinds...))
	if err != nil {
		return Config{}, err
	}
	if config.Kind == kindClaim {
		config.options, config.power, err = decodeClaimConfig(raw)
		return config, err
	}
	if config.Kind == kindVFIO {
		config.vfio, err = decodeVFIO(raw)
		return config, err
	}
	if err := decodeStrictly(raw, &config); err != nil || config.Sharing == nil {
		return config, err
	}
	return config, config.Sharing.validate(config.Kind)
}

func decodeStrictly[T any](raw []byte, into *T) error {
	unknown, err := strictjson.UnmarshalStrict(raw, into)
	if err != nil {
		return inUsersTerms(err)
	}
	return join(unknown...)
}

func (s *sharing) validate(kind string) error {
	if err := oneOf(strategyPath, s.Strategy, timeSlicing, mps); err != nil {
		return err
	}
	var problems []error
	switch {
	case s.TimeSlicing == nil:
	case kind == kindMIG || s.Strategy != timeSlicing:
		problems = append(problems, field.Forbidden(slicingPath, "it goes only with the strategy TimeSlicing in a GpuConfig"))
	case s.TimeSlicing.Interval != nil:
		problems = append(problems, oneOf(slicingPath.Child("interval"), *s.TimeSlicing.Interval, device.TimeSlices()...))
	}
	switch {
	case s.MPS == nil:
	case s.Strategy != mps:
		problems = append(problems, field.Forbidden(mpsPath, "it goes only with the strategy MPS"))
	default:
		problems = append(problems, s.MPS.validate())
	}
	return join(problems...)
}

func (c *mpsConfig) validate() error {
	var problems []error
	if p := c.ThreadPercentage; p != nil && (*p < 0 || *p > 100) {
		problems = append(problems, field.Invalid(mpsPath.Child("defaultActiveThreadPercentage"), *p, "must be from 0 to 100"))
	}
	if c.MemoryLimit != nil && string(c.MemoryLimit) != "null" {
		problems = append(problems, checkMemory(mpsPath.Child("defaultPinnedDeviceMemoryLimit"), c.MemoryLimit))
	}
	for _, key := range slices.Sorted(maps.Keys(c.PerDeviceLimit)) {
		problems = append(problems, checkMemory(perDevicePath.Key(key), c.PerDeviceLimit[key]))
	}
	return join(problems...)
}

func checkMemory(path *field.Path, raw json.RawMessage) error {
	if bytesOf(raw) == 0 {
		return field.Invalid(path, strings.Trim(string(raw), `" `), `must be a quantity of at least 1Mi, such as "10Gi"`)
	}
	return nil
}

// bytesOf returns 0 unless raw is a quantity of at least 1Mi. One that no GPU has is cut down.
func bytesOf(raw json.RawMessage) int64 {
	const most = 1 << 50
	text := strings.Trim(string(raw), `" `)
	_, exponent, _ := strings.Cut(strings.ToLower(text), "e")
	if len(text) <= maxQuantityLength && len(exponent) <= len("+99") {
		if quantity, err := resource.ParseQuantity(text); err == nil && quantity.CmpInt64(1<<20) >= 0 {
			if quantity.CmpInt64(most) > 0 {
				return most
			}
			return quantity.Value()
		}
	}
	return 0
}

func oneOf(path *field.Path, value string, allowed ...string) error {
	switch {
	case slices.Contains(allowed, value):
		return nil
	case value == "":
		return field.Required(path, "set it to "+strings.Join(allowed, " or "))
	default:
		return field.NotSupported(path, value, allowed)
	}
}

// inUsersTerms rewords a decoder's error, which speaks of Go types.
func inUsersTerms(err error) error {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return err
	}
	want := "an object"
	switch mismatch.Type.String() {
	case "int":
		want = "a whole number, without quotes"
	case "bool":
		want = "true or false, without quotes"
	case "string":
		want = "a string"
	case "[]string":
		want = "a list"
	}
	name := strings.TrimPrefix(mismatch.Field, "header.")
	if name == "" {
		name = "parameters"
	}
	return fmt.Errorf("%s: must be %s, but is a JSON %s", name, want, mismatch.Value)
}

// join puts the errors on one line, as `kubectl describe` shows them best.
func join(problems ...error) error {
	if err := errors.Join(problems...); err != nil {
		return errors.New(strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	return nil
}
