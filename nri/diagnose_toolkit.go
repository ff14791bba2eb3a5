package nri

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/nri/internal/settings"
)

// checkToolkit looks for a way to get GPUs through NVIDIA_VISIBLE_DEVICES alone.
func (d *Diagnosis) checkToolkit(ctx context.Context) doctor.Outcome {
	runtime := d.runtime.Load()
	status, err := runtime.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	if err != nil {
		return doctor.FailedWith(fmt.Errorf("ask the runtime for its handlers: %w", err), stuckRuntime)
	}
	handlers, fallback := toolkitHandlers(status)
	var everywhere string
	if runtime.name == crioName {
		setting, _ := settings.Last(settings.OfRuntime(d.opts.Host, crioName), "default_runtime")
		fallback = setting.Value
		if hooks := d.opts.Host.Glob("/usr/share/containers/oci/hooks.d/*nvidia*.json", "/etc/containers/oci/hooks.d/*nvidia*.json", "/run/containers/oci/hooks.d/*nvidia*.json"); len(hooks) > 0 {
			everywhere = "the toolkit's OCI hook is in " + hooks[0]
		}
	}
	if slices.Contains(handlers, fallback) || strings.Contains(fallback, "nvidia") {
		everywhere = "the default runtime handler, " + fallback + ", is the toolkit's"
	}
	if everywhere == "" && len(handlers) == 0 {
		return doctor.Passed("the runtime does not use NVIDIA's container toolkit")
	}
	found := cmp.Or(everywhere, "the toolkit has the runtime handlers "+strings.Join(handlers, ", "))
	configs := settings.OfToolkit(d.opts.Host)
	const remedy = "Set the chart's toolkit.block to true (if it is, pass --block-toolkit here), or remove the toolkit: see docs/toolkit.md."
	switch {
	case len(configs) > 0 && !slices.ContainsFunc(configs, func(s settings.Setting) bool { return s.Value != "false" }):
		return doctor.Passed(found + ", but " + configs[0].String())
	case d.opts.BlockToolkit:
		return doctor.Passed(found + ", but gpugraft is set to block it")
	case everywhere == "":
		return doctor.Warned(found+", so a pod with such a RuntimeClass can take every GPU with no claim", remedy)
	}
	return doctor.Failed(found+", so any container with NVIDIA_VISIBLE_DEVICES=all gets every GPU, with no claim and no audit record", remedy)
}

// toolkitHandlers returns the handlers that lead to the toolkit, and the name of
// the default one. Only containerd tells that, and the program behind each.
func toolkitHandlers(status *runtimeapi.StatusResponse) (handlers []string, fallback string) {
	var config struct {
		Containerd struct {
			DefaultRuntimeName string
			Runtimes           map[string]struct{ Options struct{ BinaryName string } }
		}
	}
	_ = json.Unmarshal([]byte(status.GetInfo()["config"]), &config)
	for name, runtime := range config.Containerd.Runtimes {
		if strings.Contains(runtime.Options.BinaryName, "nvidia") {
			handlers = append(handlers, name)
		}
	}
	if len(config.Containerd.Runtimes) > 0 {
		// A handler may keep the toolkit's name, and lead to plain runc.
		if slices.Sort(handlers); slices.Contains(handlers, config.Containerd.DefaultRuntimeName) {
			fallback = config.Containerd.DefaultRuntimeName
		}
		return handlers, fallback
	}
	for _, handler := range status.GetRuntimeHandlers() {
		if strings.HasPrefix(handler.GetName(), "nvidia") {
			handlers = append(handlers, handler.GetName())
		}
	}
	return slices.Sorted(slices.Values(handlers)), ""
}
