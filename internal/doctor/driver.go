package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpugraft/gpugraft/internal/control"
)

// The checks that those of other packages wait for.
const (
	RuntimeCheck = "runtime"
	DriverCheck  = "driver"
)

// recentCrash is twice the kubelet's longest back-off.
const recentCrash = 10 * time.Minute

// Pod is a pod of the driver, as the container runtime has it.
type Pod struct {
	Namespace, Name string
	// Runs are those of its container that the runtime still has, the newest first.
	Runs []ContainerRun
}

// ContainerRun is one attempt of a container.
type ContainerRun struct {
	Attempt    uint32
	Running    bool
	ExitCode   int32
	FinishedAt time.Time
	// Log is a path on the node.
	Log string
}

// Driver looks at gpugraft itself, from outside its process.
type Driver struct {
	Host Host
	// StateDir is where this process sees that folder.
	StateDir string
	// Pods lists the driver's pods on this node, once RuntimeCheck is over.
	Pods func(context.Context) ([]Pod, error)

	installed atomic.Bool
	unready   atomic.Pointer[[]string]
}

// Installed reports whether DriverCheck has found a driver, in whatever health.
func (d *Driver) Installed() bool { return d.installed.Load() }

// Unready returns the reasons that the driver gave to DriverCheck.
func (d *Driver) Unready() []string {
	if reasons := d.unready.Load(); reasons != nil {
		return *reasons
	}
	return nil
}

// Check tells a driver that is ready from one that is broken, and from none.
func (d *Driver) Check() Check {
	return Check{Name: DriverCheck, After: RuntimeCheck, IfStuck: frozen, Run: d.check}
}

const frozen = "Delete the driver's pod on this node. Its DaemonSet makes a new one, and workloads keep running."

func (d *Driver) check(ctx context.Context) Outcome {
	_, err := control.Call(ctx, d.StateDir, http.MethodGet, "/readyz")
	if errors.Is(err, control.ErrNoDriver) {
		return d.checkPods(ctx)
	}
	d.installed.Store(true)
	if err == nil {
		return Passed("gpugraft is running and ready")
	}
	refusal, answered := errors.AsType[control.Refusal](err)
	if !answered {
		return FailedWith(err, frozen)
	}
	reasons := strings.Split(string(refusal), "\n")
	d.unready.Store(&reasons)
	return Failed("gpugraft is not ready: "+strings.Join(reasons, "; "), "Mend the other checks that fail. The driver then recovers with no restart.")
}

func (d *Driver) checkPods(ctx context.Context) Outcome {
	pods, err := d.Pods(ctx)
	if err != nil {
		return Skip(fmt.Sprintf("no driver answers, and whether one is installed is not known: %v", err))
	}
	if len(pods) == 0 {
		if prepared, _ := filepath.Glob(filepath.Join(d.StateDir, "claims", "*.json")); len(prepared) > 0 {
			return Failed("the driver has no pod on this node, but its store has "+Count(len(prepared), "prepared claim"),
				"Bring the driver back, or their pods can neither restart nor terminate: see its DaemonSet's events and node selector. If it has left for good, clean the node as in docs/install.md.")
		}
		return Skip("gpugraft is not installed on this node")
	}
	d.installed.Store(true)
	for _, pod := range pods {
		if outcome, healthy := d.checkPod(pod); !healthy {
			return outcome
		}
	}
	return Skip(fmt.Sprintf("the pod %s/%s runs, but has no control socket in %s to ask", pods[0].Namespace, pods[0].Name, d.StateDir))
}

func (d *Driver) checkPod(pod Pod) (outcome Outcome, healthy bool) {
	name := pod.Namespace + "/" + pod.Name
	exited := slices.IndexFunc(pod.Runs, func(run ContainerRun) bool { return !run.FinishedAt.IsZero() })
	running := len(pod.Runs) > 0 && pod.Runs[0].Running
	switch {
	case exited < 0 && !running:
		return Failed("the container of the pod "+name+" has not started",
			fmt.Sprintf("See `kubectl --namespace %s describe pod %s`. The usual cause is an image that cannot be pulled.", pod.Namespace, pod.Name)), false
	case exited < 0 || running && time.Since(pod.Runs[exited].FinishedAt) > recentCrash:
		return Outcome{}, true
	}
	last := pod.Runs[exited]
	detail := fmt.Sprintf("run %d of the pod %s exited with status %d%s", last.Attempt+1, name, last.ExitCode, d.lastWords(last))
	remedy := fmt.Sprintf("Mend what its log names: `kubectl --namespace %s logs --previous %s`.", pod.Namespace, pod.Name)
	if running {
		return Warned("the driver has just restarted: "+detail, remedy), false
	}
	return Failed("the driver is down: "+detail, remedy), false
}

// lastWords returns the end of a run's log, less the runtime's time, stream and tag.
func (d *Driver) lastWords(run ContainerRun) string {
	text, _ := readEnd(d.Host.Path(run.Log))
	for _, line := range slices.Backward(strings.Split(string(text), "\n")) {
		if words := strings.SplitN(line, " ", 4); len(words) == 4 && words[1] == "stderr" {
			return ", after: " + words[3]
		}
	}
	return ""
}

// Parts has what the driver says of itself, and the end of its containers' logs.
func (d *Driver) Parts() []Part {
	return []Part{{Name: "driver", Gather: d.gatherAnswers}, {Name: "logs", Gather: d.gatherLogs}}
}

func (d *Driver) gatherAnswers(ctx context.Context) (files []File, err error) {
	for _, name := range []string{"readyz.txt", "status.json", "metrics.txt"} {
		path := "/" + strings.TrimSuffix(name, filepath.Ext(name))
		answer, askErr := control.Call(ctx, d.StateDir, http.MethodGet, path)
		switch _, refused := errors.AsType[control.Refusal](askErr); {
		case askErr == nil, refused && path == "/readyz":
			files = append(files, File{name, answer})
		case refused:
			err = errors.Join(err, fmt.Errorf("%s: %w", path, askErr))
		default:
			return files, errors.Join(err, askErr)
		}
	}
	return files, err
}

func (d *Driver) gatherLogs(ctx context.Context) (files []File, err error) {
	pods, err := d.Pods(ctx)
	for _, pod := range pods {
		for _, run := range pod.Runs {
			if text, readErr := readEnd(d.Host.Path(run.Log)); readErr != nil {
				err = errors.Join(err, readErr)
			} else {
				files = append(files, File{fmt.Sprintf("%s.%d.log", pod.Name, run.Attempt), text})
			}
		}
	}
	return files, err
}
