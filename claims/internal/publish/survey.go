package publish

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/kubelet"
	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/device"
)

// survey looks for other software that offers the GPUs, for its pods, and for those of gpugraft's other mode.
func (p *Publisher) survey(ctx context.Context, now state.Snapshot) error {
	running := otherdrivers.DevicePlugin(ctx, p.opts.HostRoot)
	alive := func(socket string) bool { return !kubelet.IsDead(ctx, socket) }
	// Under the same name package leader looks out for it.
	if p.opts.DriverName != otherdrivers.OfficialDriver && slices.ContainsFunc(otherdrivers.DRASockets(kubelet.RegistryDir(p.opts.KubeletDir), otherdrivers.OfficialDriver), alive) {
		running = errors.New("NVIDIA's DRA driver serves this node")
	}
	running = p.otherDriver.Update(running)
	// The scheduler does not know that such a pod's device is one of ours under another name.
	inherited := stillHas(now.Pods, entitle.Pod.HoldsForeignDevice, "NVIDIA's DRA driver")
	foreign, own := otherdrivers.DevicePluginUsers(p.opts.HostRoot, p.living)
	if p.opts.DevicePlugin == nil {
		return cmp.Or(running, otherdrivers.Allocatable(now.Node), inherited, foreign, own)
	}
	if own = stillHas(now.Pods, func(found entitle.Pod) bool { return found.HasClaim(false) }, "DRA mode"); own != nil {
		own = device.Mark(own, device.ErrOtherMode)
	}
	return cmp.Or(running, inherited, foreign, own)
}

// living names a pod that has not ended, and returns "" for any other.
func (p *Publisher) living(uid string) string {
	if pod := p.opts.State.Entitlements.Pods.ByUID(uid); pods.Live(pod) {
		return pods.Identify(pod).String()
	}
	return ""
}

func stillHas(live []entitle.Pod, has func(entitle.Pod) bool, source string) error {
	var users []string
	for _, found := range live {
		if has(found) {
			users = append(users, found.Pod.String())
		}
	}
	if len(users) == 0 {
		return nil
	}
	return fmt.Errorf("pod %s still has a GPU from %s", slices.Min(users), source)
}
