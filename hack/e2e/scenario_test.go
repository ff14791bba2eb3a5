//go:build e2e

package e2e

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpugraft/gpugraft/hack/internal/evidence"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
)

// scenario is one test's namespace. Its methods fail the test on an error.
type scenario struct {
	*workloads
	t *testing.T
}

// begin waits for a healthy driver, and has the evidence checked at the end.
// The namespace has a template named gpu, for any one GPU.
func begin(t *testing.T, labels ...string) scenario {
	t.Helper()
	w, err := newWorkloads(t.Context(), "test-"+strings.ToLower(rand.Text()[:8]), labels...)
	require.NoError(t, err)
	s := scenario{w, t}
	if s.driverReady(); node.hasDRA {
		s.template("gpu", oneGPU())
	}
	t.Cleanup(func() {
		ctx := context.Background()
		if t.Failed() {
			s.dump(ctx)
		}
		require.NoError(t, w.clear(ctx))
		assert.NoError(t, verify(ctx, w))
	})
	return s
}

// sibling returns another namespace, whose evidence is checked with the first's.
func (s scenario) sibling(labels ...string) scenario {
	w, err := newWorkloads(s.t.Context(), s.namespace+"-"+strings.ToLower(rand.Text()[:4]), labels...)
	require.NoError(s.t, err)
	other := scenario{w, s.t}
	other.template("gpu", oneGPU())
	s.t.Cleanup(func() {
		require.NoError(s.t, w.clear(context.Background()))
		s.containers = append(s.containers, w.containers...)
	})
	return other
}

func (s scenario) dump(ctx context.Context) {
	events, _ := node.Output(ctx, "kubectl", "-n", s.namespace, "get", "pods,events", "--request-timeout=5s")
	driver, _ := findDriver(ctx)
	lines := slices.DeleteFunc(strings.Split(driver.log(), "\n"), func(line string) bool { return strings.Contains(line, " stdout ") })
	s.t.Logf("%s\n%s", events, strings.Join(lines[max(0, len(lines)-20):], "\n"))
}

func (s scenario) eventually(check func(ctx context.Context) error) {
	s.t.Helper()
	require.NoError(s.t, lab.Poll(s.t.Context(), patience, check))
}

// undo runs when the test ends, before its pods are deleted.
func (s scenario) undo(f func(ctx context.Context) error) {
	s.t.Cleanup(func() { assert.NoError(s.t, f(context.Background())) })
}

func (s scenario) template(name string, devices resourceapi.DeviceClaim) {
	s.t.Helper()
	require.NoError(s.t, s.addTemplate(s.t.Context(), name, devices))
}

func (s scenario) claim(name string, devices resourceapi.DeviceClaim) {
	s.t.Helper()
	require.NoError(s.t, s.addClaim(s.t.Context(), name, devices))
}

func (s scenario) start(p *corev1.Pod) *corev1.Pod {
	s.t.Helper()
	p, err := s.addPod(s.t.Context(), p)
	require.NoError(s.t, err)
	return p
}

// run starts a pod whose container main stays up with the given claims, and waits for it.
func (s scenario) run(name string, claims ...string) (*corev1.Pod, []string) {
	s.t.Helper()
	p := s.start(pod(name, container("main", stay, claims...)))
	return p, s.gpus(p, "main")
}

func (s scenario) delete(p *corev1.Pod) {
	s.t.Helper()
	require.NoError(s.t, remove(s.t.Context(), node.kube.CoreV1().Pods(p.Namespace).Delete, p.Name, nil))
}

func (s scenario) forceDelete(p *corev1.Pod) {
	s.t.Helper()
	require.NoError(s.t, remove(s.t.Context(), node.kube.CoreV1().Pods(p.Namespace).Delete, p.Name, new(int64(0))))
}

func (s scenario) open(p *corev1.Pod) {
	s.t.Helper()
	require.NoError(s.t, os.WriteFile(node.NodePath(reportsDir+"/"+string(p.UID)+".open"), nil, 0o644))
}

// reports waits until a container has run n times, and returns what it saw each time.
func (s scenario) reports(p *corev1.Pod, container string, n int) []evidence.Report {
	s.t.Helper()
	var reports []evidence.Report
	s.eventually(func(context.Context) (err error) {
		if reports, err = reportsOf(string(p.UID), container); err == nil && len(reports) < n {
			err = fmt.Errorf("container %s of pod %s has run %d times, not %d", container, p.Name, len(reports), n)
		}
		return err
	})
	return reports
}

// gpus returns the UUIDs that nvidia-smi listed in a container's first run.
func (s scenario) gpus(p *corev1.Pod, container string) []string {
	s.t.Helper()
	return s.reports(p, container, 1)[0].GPUs
}

// regains waits until a run of the container main, after the first n, has GPUs, and returns its report.
func (s scenario) regains(p *corev1.Pod, n int) evidence.Report {
	s.t.Helper()
	for ; ; n++ {
		if report := s.reports(p, "main", n+1)[n]; !report.Empty() {
			return report
		}
		require.Less(s.t, n, 30, "the container keeps running without its GPU")
	}
}

func (s scenario) running(p *corev1.Pod, container string) running {
	s.t.Helper()
	var found running
	s.eventually(func(ctx context.Context) (err error) {
		found, err = find(ctx, map[string]string{"io.kubernetes.pod.uid": string(p.UID), "io.kubernetes.container.name": container})
		return err
	})
	return found
}

// crash kills a container, which needs neither the API server nor the driver.
func (s scenario) crash(p *corev1.Pod, container string) {
	s.t.Helper()
	require.NoError(s.t, s.running(p, container).signal(s.t.Context(), "KILL"))
}

func (s scenario) exec(p *corev1.Pod, container, script string) (string, int32) {
	s.t.Helper()
	output, status, err := s.running(p, container).exec(s.t.Context(), script)
	require.NoError(s.t, err)
	return output, status
}

func (s scenario) phase(p *corev1.Pod, want corev1.PodPhase) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		now, err := node.kube.CoreV1().Pods(p.Namespace).Get(ctx, p.Name, metav1.GetOptions{})
		if err == nil && now.Status.Phase != want {
			err = fmt.Errorf("pod %s is %s, not %s", p.Name, now.Status.Phase, want)
		}
		return err
	})
}

// event waits for an Event about the named object that has the given text.
func (s scenario) event(name, text string) corev1.Event {
	s.t.Helper()
	namespace := s.namespace
	if name == lab.NodeName {
		namespace = metav1.NamespaceDefault
	}
	var found corev1.Event
	s.eventually(func(ctx context.Context) error {
		events, err := node.kube.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: "involvedObject.name=" + name})
		if err != nil {
			return err
		}
		for _, found = range events.Items {
			if strings.Contains(found.Message, text) {
				return nil
			}
		}
		return fmt.Errorf("no event of %s says %q", name, text)
	})
	return found
}

// records returns a pod's audit records of one kind.
func (s scenario) records(p *corev1.Pod, event audit.Event) []audit.Record {
	s.t.Helper()
	records, err := node.audit()
	require.NoError(s.t, err)
	return slices.DeleteFunc(records, func(r audit.Record) bool { return r.Pod.UID != string(p.UID) || r.Event != event })
}

// record waits for a pod's first audit record of one kind.
func (s scenario) record(p *corev1.Pod, event audit.Event) audit.Record {
	s.t.Helper()
	s.eventually(func(context.Context) error {
		if len(s.records(p, event)) == 0 {
			return fmt.Errorf("pod %s has no %s record", p.Name, event)
		}
		return nil
	})
	return s.records(p, event)[0]
}

// claimFile returns the store's record of a pod's first claim.
func (s scenario) claimFile(p *corev1.Pod) string {
	s.t.Helper()
	return node.NodePath(stateDir + "/claims/" + s.record(p, audit.Inject).Devices[0].ClaimUID + ".json")
}

func (s scenario) kernel() *sim.Kernel {
	s.t.Helper()
	kernel, err := node.Kernel()
	require.NoError(s.t, err)
	return kernel
}

// driver waits for a running driver other than the given ones.
func (s scenario) driver(not ...running) running {
	s.t.Helper()
	var driver running
	s.eventually(func(ctx context.Context) (err error) {
		if driver, err = findDriver(ctx); err == nil && slices.ContainsFunc(not, func(old running) bool { return old.id == driver.id }) {
			err = errors.New("the driver has not restarted")
		}
		return err
	})
	return driver
}

func driverIsReady(ctx context.Context) error {
	driver, err := findDriver(ctx)
	if err == nil {
		_, err = driver.get(ctx, "/readyz")
	}
	return err
}

func (s scenario) driverReady() running {
	s.t.Helper()
	s.eventually(driverIsReady)
	return s.driver()
}

// unready waits until the driver gives a reason with the given text.
func (s scenario) unready(get func(context.Context, string) (string, error), text string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		if body, err := get(ctx, "/readyz"); err == nil || !strings.Contains(body, text) {
			return errors.Join(err, fmt.Errorf("/readyz does not say %q", text))
		}
		return nil
	})
}

// killDriver sends SIGKILL, and returns the next driver once it runs.
func (s scenario) killDriver() running {
	s.t.Helper()
	old := s.driver()
	require.NoError(s.t, old.signal(s.t.Context(), "KILL"))
	return s.driver(old)
}

func patchDaemonSet(ctx context.Context, name, template string) error {
	return lab.Poll(ctx, patience, func(ctx context.Context) error {
		_, err := node.kube.AppsV1().DaemonSets(lab.Namespace).Patch(ctx, name, types.MergePatchType, []byte(`{"spec":{"template":`+template+`}}`), metav1.PatchOptions{})
		return err
	})
}

// takeOff keeps a DaemonSet off the node until back is called, or the test ends.
func (s scenario) takeOff(name string, finder func(context.Context) (running, error)) (back func(context.Context) error) {
	s.t.Helper()
	back = func(ctx context.Context) error {
		return patchDaemonSet(ctx, name, `{"spec":{"nodeSelector":{"away":null}}}`)
	}
	s.undo(back)
	require.NoError(s.t, patchDaemonSet(s.t.Context(), name, `{"spec":{"nodeSelector":{"away":"yes"}}}`))
	require.NoError(s.t, awaitGone(s.t.Context(), finder))
	return back
}

func awaitGone(ctx context.Context, finder func(context.Context) (running, error)) error {
	return lab.Poll(ctx, patience, func(ctx context.Context) error {
		if found, err := finder(ctx); err == nil {
			return fmt.Errorf("the container %s still runs", found.id)
		}
		return nil
	})
}

// removeDriver takes the driver off the node until the function it returns is
// called. That one returns the new driver as soon as it runs.
func (s scenario) removeDriver() (restore func() running) {
	s.t.Helper()
	back := s.takeOff("gpugraft", findDriver)
	return func() running {
		s.t.Helper()
		require.NoError(s.t, back(s.t.Context()))
		return s.driver()
	}
}

// rollOut replaces the driver's pod, and waits until the old one has gone.
func rollOut(ctx context.Context) error {
	id := rand.Text()
	if err := patchDaemonSet(ctx, "gpugraft", `{"metadata":{"annotations":{"rollout":"`+id+`"}}}`); err != nil {
		return err
	}
	return lab.Poll(ctx, 2*patience, func(ctx context.Context) error {
		pods, err := node.kube.CoreV1().Pods(lab.Namespace).List(ctx, driverPods)
		if err == nil && (len(pods.Items) != 1 || pods.Items[0].Annotations["rollout"] != id) {
			err = errors.New("the rollout is not over")
		}
		return err
	})
}

// stop takes a component down until the function it returns is called.
func (s scenario) stop(component string) (start func()) {
	s.t.Helper()
	s.undo(func(context.Context) error { return node.Start(component) })
	require.NoError(s.t, node.Stop(s.t.Context(), component))
	return func() { require.NoError(s.t, node.Start(component)) }
}
