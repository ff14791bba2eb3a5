package report

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const rebootRequired corev1.NodeConditionType = "GPURebootRequired"

// RebootCondition tells tools that reboot nodes of a GPU whose fault needs that.
type RebootCondition struct {
	State  *state.State
	Client kubernetes.Interface
	Log    logrus.FieldLogger
}

// Run is the leader's. A Node that has never had such a GPU gets no condition.
func (r RebootCondition) Run(ctx context.Context) {
	failure := condition.New(nil)
	notify.Loop(ctx, time.Second, func() time.Duration {
		err := r.write(ctx, r.State.Snapshot())
		if failure.Set(err) && err != nil && ctx.Err() == nil {
			r.Log.WithError(err).Warnf("Cannot set the Node's condition %s", rebootRequired)
		}
		if err != nil {
			return 10 * time.Second
		}
		return 0
	}, &r.State.Changes)
}

func (r RebootCondition) write(ctx context.Context, now state.Snapshot) error {
	if now.Node == nil || !now.Scanned || now.InventoryErr != nil {
		return nil
	}
	var faults []string
	for _, card := range now.Inventory.All() {
		if card.RecoveryAction == device.RebootNode && !r.State.Excludes(card) {
			faults = append(faults, fmt.Sprintf("%s (%s): %s", card.Name, card.UUID, card.Fault.Reason))
		}
	}
	wanted := corev1.NodeCondition{Type: rebootRequired, Status: corev1.ConditionFalse, Reason: "NoRebootRequired", Message: "no GPU needs a reboot"}
	var last corev1.NodeCondition
	if i := slices.IndexFunc(now.Node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == rebootRequired }); i >= 0 {
		last = now.Node.Status.Conditions[i]
	}
	if len(faults) > 0 {
		wanted.Status, wanted.Reason, wanted.Message = corev1.ConditionTrue, "GPUFault", strings.Join(faults, "; ")
	}
	if last.Type == "" && len(faults) == 0 || last.Status == wanted.Status && last.Message == wanted.Message {
		return nil
	}
	if wanted.LastHeartbeatTime, wanted.LastTransitionTime = metav1.Now(), last.LastTransitionTime; last.Status != wanted.Status {
		wanted.LastTransitionTime = wanted.LastHeartbeatTime
	}
	patch, err := json.Marshal(map[string]map[string][]corev1.NodeCondition{"status": {"conditions": {wanted}}})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	_, err = r.Client.CoreV1().Nodes().PatchStatus(ctx, now.Node.Name, patch)
	return err
}
