package conn

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpugraft/gpugraft/internal/audit"
)

func TestValidatorIsChosenByTheRuntimesNRI(t *testing.T) {
	for version, want := range map[string]bool{
		"v0.8.0": false, "v0.10.0": true, "v0.12.3": true, "v0.12.4": true, "v0.12.5": false, "v1.0.0": false, "0.0.0-unknown": false, "unknown": false,
	} {
		assert.Equal(t, want, needsValidator(version), version)
	}
}

func TestValidatorIsChosenWhereTheRuntimeStatesNoNRIVersion(t *testing.T) {
	for stated, want := range map[audit.Runtime]bool{
		{Name: "cri-o", Version: "1.34.0"}: true, {Name: "cri-o", Version: "1.35.2-3.rhaos4.22.el9"}: true, {Name: "cri-o", Version: "1.33.4"}: false,
		{Name: "containerd", Version: "2.2.1~ds1"}: true, {Name: "containerd", Version: "1.7.27+bottlerocket"}: false, {Name: "other", Version: "9.0"}: false,
	} {
		assert.Equal(t, want, needsValidator(nriVersionOf(stated, "")), stated)
	}
	assert.Equal(t, "v0.12.5", nriVersionOf(audit.Runtime{Name: "cri-o", Version: "1.34.0"}, "v0.12.5"))
}
