//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpugraft/gpugraft/hack/lab"
)

const (
	configPolicy = "gpugraft-config"
	goodConfig   = `{"apiVersion":"resource.nvidia.com/v1beta1","kind":"GpuConfig"}`
	badConfig    = `{"apiVersion":"resource.nvidia.com/v1beta1","kind":"GpuConfig","sharing":{}}`
)

// configured is one claim, one template and one class with the same config.
type configured struct {
	claim    *resourceapi.ResourceClaim
	template *resourceapi.ResourceClaimTemplate
	class    *resourceapi.DeviceClass
}

func (s scenario) configured(blocks ...string) configured {
	devices := oneGPU()
	for _, parameters := range blocks {
		devices = withConfig(devices, parameters)
	}
	meta, spec := metav1.ObjectMeta{Name: s.namespace, Namespace: s.namespace}, resourceapi.ResourceClaimSpec{Devices: devices}
	c := configured{
		claim:    &resourceapi.ResourceClaim{ObjectMeta: meta, Spec: spec},
		template: &resourceapi.ResourceClaimTemplate{ObjectMeta: meta, Spec: resourceapi.ResourceClaimTemplateSpec{Spec: spec}},
		class:    &resourceapi.DeviceClass{ObjectMeta: metav1.ObjectMeta{Name: meta.Name}},
	}
	for _, config := range devices.Config {
		c.class.Spec.Config = append(c.class.Spec.Config, resourceapi.DeviceClassConfiguration{DeviceConfiguration: config.DeviceConfiguration})
	}
	return c
}

// create returns the API server's answer for each of the three, by the path of its config.
func (c configured) create(ctx context.Context, dryRun ...string) map[string]error {
	answers, options := map[string]error{}, metav1.CreateOptions{DryRun: dryRun}
	_, answers["spec.devices.config"] = node.dra.ResourceClaims(c.claim.Namespace).Create(ctx, c.claim, options)
	_, answers["spec.spec.devices.config"] = node.dra.ResourceClaimTemplates(c.template.Namespace).Create(ctx, c.template, options)
	_, answers["spec.config"] = node.dra.DeviceClasses().Create(ctx, c.class, options)
	return answers
}

// setConfigPolicy waits until the API server acts on the change, which it does about once a second.
func (s scenario) setConfigPolicy(ctx context.Context, action admissionv1.ValidationAction) error {
	patch := fmt.Appendf(nil, `{"spec":{"validationActions":[%q]}}`, action)
	_, err := node.kube.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Patch(ctx, configPolicy, types.MergePatchType, patch, metav1.PatchOptions{})
	if err != nil {
		return err
	}
	probe := s.configured(badConfig).claim
	probe.Name = "probe"
	return lab.Poll(ctx, patience, func(ctx context.Context) error {
		_, err := node.dra.ResourceClaims(s.namespace).Create(ctx, probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		switch {
		case action != admissionv1.Deny:
			return err
		case err != nil && strings.Contains(err.Error(), configPolicy):
			return nil
		default:
			return errors.Join(err, errors.New("the config policy does not refuse bad config"))
		}
	})
}

// admitBadConfig lets bad config through to the driver, until the test ends or calls the function it returns.
func (s scenario) admitBadConfig() (restore func()) {
	s.t.Helper()
	s.undo(func(ctx context.Context) error { return s.setConfigPolicy(ctx, admissionv1.Deny) })
	require.NoError(s.t, s.setConfigPolicy(s.t.Context(), admissionv1.Audit))
	return func() { require.NoError(s.t, s.setConfigPolicy(s.t.Context(), admissionv1.Deny)) }
}

func TestConfigPolicyGivesTheDriversVerdicts(t *testing.T) {
	s := begin(t)
	text, err := os.ReadFile("../../claims/internal/config/testdata/verdicts.json")
	require.NoError(t, err)
	var cases []struct {
		Parameters json.RawMessage `json:"parameters"`
		Accepted   bool            `json:"accepted"`
		Field      string          `json:"field"`
		Allowed    []string        `json:"allowed"`
	}
	require.NoError(t, json.Unmarshal(text, &cases))
	require.NotEmpty(t, cases)

	for _, c := range cases {
		raw := string(c.Parameters)
		for path, err := range s.configured(raw).create(t.Context(), metav1.DryRunAll) {
			if c.Accepted {
				assert.NoError(t, err, raw)
				continue
			}
			assert.ErrorContains(t, err, " "+path+"[0].opaque.parameters."+c.Field+": ", raw)
			_, advice, _ := strings.Cut(fmt.Sprint(err), "parameters."+c.Field+": ")
			for _, value := range c.Allowed {
				assert.Contains(t, advice, value, raw)
			}
		}
	}
}

// Past CEL's cost limit the policy admits everything, so only a refusal shows that it is within it.
func TestConfigPolicyJudgesTheLastOfAFullList(t *testing.T) {
	s := begin(t)
	var limits []string
	for i := range resourceapi.AllocationResultsMaxSize {
		limits = append(limits, fmt.Sprintf(`"%d":"10Gi","GPU-%036[1]d":"10Gi"`, i))
	}
	wide := `{"apiVersion":"resource.nvidia.com/v1beta1","kind":"GpuConfig","sharing":{"strategy":"MPS","mpsConfig":{"multiUser":true,
		"defaultActiveThreadPercentage":50,"defaultPinnedDeviceMemoryLimit":"1Gi","defaultPerDevicePinnedMemoryLimit":{` + strings.Join(limits, ",") + `}}}}`
	const last = resourceapi.DeviceConfigMaxSize - 1
	for path, err := range s.configured(append(slices.Repeat([]string{wide}, last), badConfig)...).create(t.Context(), metav1.DryRunAll) {
		assert.ErrorContains(t, err, fmt.Sprintf(" %s[%d].opaque.parameters.sharing.strategy: ", path, last))
	}
	for path, err := range s.configured(slices.Repeat([]string{badConfig}, last+1)...).create(t.Context(), metav1.DryRunAll) {
		assert.ErrorContains(t, err, " "+path+"[0].opaque.parameters.sharing.strategy: ", "many faults still fit in a message")
	}
}

func TestConfigPolicyLeavesOtherDriversAlone(t *testing.T) {
	s := begin(t)
	foreignThen := func(parameters string) map[string]error {
		c := s.configured(`{"kind":"NICConfig","sharing":7}`, parameters)
		c.claim.Spec.Devices.Config[0].Opaque.Driver = "nic.example.com" // The three share the block.
		return c.create(t.Context(), metav1.DryRunAll)
	}
	for path, err := range foreignThen(goodConfig) {
		assert.NoError(t, err, path)
	}
	for path, err := range foreignThen(badConfig) {
		assert.ErrorContains(t, err, "denied request: "+path+"[1].")
	}
}

func TestConfigPolicyLetsOlderObjectsChangeAndGo(t *testing.T) {
	s := begin(t)
	ctx, name := t.Context(), s.namespace
	restore := s.admitBadConfig()
	for path, err := range s.configured(badConfig).create(ctx) {
		require.NoError(t, err, path)
	}
	s.undo(func(ctx context.Context) error {
		_, err := node.Output(ctx, "kubectl", "delete", "deviceclass", name, "--ignore-not-found", "--wait=false")
		return err
	})
	restore()

	class, err := node.dra.DeviceClasses().Get(ctx, name, metav1.GetOptions{})
	require.NoError(t, err)
	update := func(blocks ...string) error {
		class.Spec = s.configured(blocks...).class.Spec
		_, err := node.dra.DeviceClasses().Update(ctx, class, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	}
	require.NoError(t, update(goodConfig, badConfig), "the old block may stay")
	require.ErrorContains(t, update(badConfig, "{}"), "denied request: spec.config[1].", "a new one is judged")

	s.kubectl("--namespace", name, "patch", "resourceclaim", name, "--subresource=status", "--type=merge", `--patch={"status":{"allocation":{}}}`)
	all := []string{"--namespace", name, "resourceclaim/" + name, "resourceclaimtemplate/" + name, "deviceclass/" + name}
	s.kubectl(append([]string{"patch", "--type=merge", `--patch={"metadata":{"finalizers":["gpugraft.test/hold"]}}`}, all...)...)
	s.kubectl(append([]string{"delete", "--wait=false"}, all...)...)
	s.kubectl(append([]string{"patch", "--type=merge", `--patch={"metadata":{"finalizers":null}}`}, all...)...)
	assert.Empty(t, s.kubectl(append([]string{"get", "--ignore-not-found"}, all...)...))
}
