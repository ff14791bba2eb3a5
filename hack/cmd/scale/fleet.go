package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

const (
	migNode = "hollow-mig"
	// launchInterval keeps the processes from starving one another of the one machine's CPU.
	launchInterval = 250 * time.Millisecond
	// podsInFlight does the same for the pods, by how many may be starting at once.
	podsInFlight = 20
	// restTime takes in one routine scan of the GPUs, and many rounds of every repair.
	restTime = 70 * time.Second
	// quietTime lets the writes that follow the last pod of a phase count towards it.
	quietTime = 5 * time.Second
	// churnRounds is how many short pods follow one another on each free GPU.
	churnRounds = 3
)

var waitLine = regexp.MustCompile(`waiting for a turn.*wait\W+([\d.a-z]+)`)

func nodeName(i int) string { return fmt.Sprintf("hollow-%03d", i) }

// fleet is the hollow nodes, and the workloads on them.
type fleet struct {
	*hollow.Cluster
	driver string
	meter  *meter

	mu    sync.Mutex
	nodes map[string]*hollow.Node
	// running and finished count the workloads' pods, and refused the containers that had to be tried again.
	running, finished, refused int
	// channels has that of each domain whose pod has run.
	channels map[string]int64
}

func newFleet(cluster *hollow.Cluster, driver string) (*fleet, error) {
	m, err := newMeter(cluster.Config)
	return &fleet{Cluster: cluster, driver: driver, meter: m, nodes: map[string]*hollow.Node{}, channels: map[string]int64{}}, err
}

func (f *fleet) close() {
	var stops sync.WaitGroup
	for _, node := range f.nodes {
		stops.Go(node.Close)
	}
	stops.Wait()
	f.meter.server.Close()
}

// exercise starts the drivers, fills the GPUs, rests and churns, and then turns to compute domains.
func (f *fleet) exercise(ctx context.Context, nodes int, onlyDomains bool) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	gpus := nodes * gpusPerNode
	filled := gpus * 9 / 10
	steps := []func() error{
		func() error { return f.addNodes(ctx, nodes) },
		func() error { go f.beat(ctx); return f.playKubelets(ctx, fail) },
	}
	if !onlyDomains {
		steps = append(steps,
			func() error { return f.start(ctx) },
			func() error { return f.runJob(ctx, "fill", filled, filled) },
			func() error { return f.rest(ctx, "90% of the GPUs in use") },
			func() error { return f.runJob(ctx, shortJob, gpus-filled, churnRounds*(gpus-filled)) },
		)
	}
	for _, step := range append(steps, func() error { return f.exerciseDomains(ctx, nodes) }) {
		if err := step(); err != nil {
			return errors.Join(err, context.Cause(ctx))
		}
	}
	return nil
}

func (f *fleet) addNodes(ctx context.Context, count int) error {
	specs := map[string]string{migNode: fmt.Sprint("A100+MIG:", gpusPerNode)}
	for i := range count {
		specs[nodeName(i)] = fmt.Sprint("H100:", gpusPerNode)
	}
	for name, gpus := range specs {
		node, err := f.NewNode(ctx, name, gpus, f.meter.config())
		if err != nil {
			return err
		}
		f.nodes[name] = node
	}
	return lab.Poll(ctx, hollow.Patience, func(ctx context.Context) error {
		set, err := f.AppsV1().DaemonSets(lab.Namespace).Get(ctx, "gpugraft", metav1.GetOptions{})
		if err == nil && int(set.Status.CurrentNumberScheduled) < len(f.nodes) {
			err = fmt.Errorf("the DaemonSet has %d pods", set.Status.CurrentNumberScheduled)
		}
		return err
	})
}

// start launches the drivers as on a first install. None counts as ready, so each takes all others for starting.
func (f *fleet) start(ctx context.Context) error {
	var starts errgroup.Group
	for _, node := range f.nodes {
		starts.Go(func() error {
			return node.Start(context.WithoutCancel(ctx), f.driver, "--node-labels", "--daemon-set="+lab.Namespace+"/gpugraft")
		})
		deadline.Sleep(ctx, launchInterval)
	}
	err := starts.Wait()
	for name := range f.nodes {
		if err == nil {
			_, err = f.Pool(ctx, name)
		}
	}
	if err != nil || !deadline.Sleep(ctx, quietTime) {
		return errors.Join(err, ctx.Err())
	}
	seen := f.meter.take()
	figures.Heading("Start, for each of %d nodes", len(f.nodes))
	seen.print(float64(len(f.nodes)))
	var waits figures.Series
	for _, node := range f.nodes {
		log, _ := os.ReadFile(node.Path("log"))
		if match := waitLine.FindSubmatch(log); match != nil {
			wait, _ := time.ParseDuration(string(match[1]))
			waits.Add(wait)
		}
	}
	if figures.Row("the wait for a turn, after that first GET", waits, "ms"); len(waits) < len(f.nodes) {
		f.meter.violate("a driver did not wait for a turn")
	}
	figures.Line(fmt.Sprintf("all, projected to %d nodes", clusterSize), "%d requests, %.0f MB",
		seen.total().requests*clusterSize/len(f.nodes), float64(seen.total().bytes)*clusterSize/float64(len(f.nodes))/1e6)
	return nil
}

func (f *fleet) rest(ctx context.Context, load string) error {
	if !deadline.Sleep(ctx, restTime) {
		return ctx.Err()
	}
	seen := f.meter.take()
	figures.Heading("At rest with %s, for each node and minute", load)
	seen.print(float64(len(f.nodes)) * restTime.Minutes())
	writes := seen.sum(call.writes).requests
	figures.Line("writes", "%d  (goal: none; %s)", writes, figures.Verdict(writes == 0))
	if writes > 0 {
		f.meter.violate("a driver wrote at rest")
	}
	return nil
}

// podSpec has one container, with a claim from a template.
func podSpec(template string) corev1.PodSpec {
	return corev1.PodSpec{
		RestartPolicy: corev1.RestartPolicyNever, ResourceClaims: []corev1.PodResourceClaim{{Name: "gpu", ResourceClaimTemplateName: &template}},
		Containers: []corev1.Container{{Name: "main", Image: lab.WorkloadImage, Resources: corev1.ResourceRequirements{Claims: []corev1.ResourceClaim{{Name: "gpu"}}}}},
	}
}

// runJob returns when all pods of a short job have finished, or all of another are running.
func (f *fleet) runJob(ctx context.Context, name string, parallel, pods int) error {
	claim := resourceapi.ResourceClaimSpec{Devices: resourceapi.DeviceClaim{Requests: []resourceapi.DeviceRequest{request("gpu", hollow.Driver, "", 1)}}}
	_, templateErr := f.ResourceV1().ResourceClaimTemplates(hollow.Namespace).Create(ctx, &resourceapi.ResourceClaimTemplate{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: resourceapi.ResourceClaimTemplateSpec{Spec: claim},
	}, metav1.CreateOptions{})
	began := time.Now()
	_, err := f.BatchV1().Jobs(hollow.Namespace).Create(ctx, &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: batchv1.JobSpec{
		Parallelism: new(int32(0)), Completions: new(int32(pods)),
		Template: corev1.PodTemplateSpec{Spec: podSpec(name)},
	}}, metav1.CreateOptions{})
	if err = errors.Join(templateErr, err); err != nil {
		return err
	}
	allowed := 0
	err = lab.Poll(ctx, hollow.Patience+time.Duration(pods)*time.Second, func(ctx context.Context) error {
		f.mu.Lock()
		started, done := f.running, map[bool]int{true: f.finished, false: f.running}[name == shortJob]
		f.mu.Unlock()
		if next := min(parallel, started+podsInFlight); next > allowed {
			if _, err := f.BatchV1().Jobs(hollow.Namespace).Patch(ctx, name, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"parallelism":%d}}`, next), metav1.PatchOptions{}); err != nil {
				return err
			}
			allowed = next
		}
		if done < pods {
			return fmt.Errorf("the job %s has got to %d of %d pods", name, done, pods)
		}
		return nil
	})
	took := time.Since(began)
	if err != nil || !deadline.Sleep(ctx, quietTime) {
		return errors.Join(err, ctx.Err())
	}
	figures.Heading("The job %s, for each of %d pods; it took %.0f s, and each container had exactly its GPU", name, pods, took.Seconds())
	f.meter.take().print(float64(pods))
	f.mu.Lock()
	defer f.mu.Unlock()
	figures.Line("containers refused and tried again", "%d", f.refused)
	f.running, f.refused = 0, 0
	return nil
}
