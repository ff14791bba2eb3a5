package claims

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/kubernetes"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/claims/internal/breakage"
	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

// DiagnosisOptions configure a Diagnosis. One of a whole cluster needs only
// DriverName, Connect, RefusedHandlers and DevicePlugin.
type DiagnosisOptions struct {
	DriverName, NodeName string
	// Connect returns a nil client where no way to the API server was given.
	Connect func() (kubernetes.Interface, error)
	// RefusedHandlers, unless nil, matches the runtime handlers that get no GPU.
	RefusedHandlers *regexp.Regexp
	// DevicePlugin is set for device-plugin mode.
	DevicePlugin bool

	Host doctor.Host
	// KubeletDir and StateDir are the node's paths.
	KubeletDir, StateDir string
	Driver               *doctor.Driver
}

// Diagnosis checks the cluster's API, the kubelet and the store. Its writes to
// the API server are dry runs.
type Diagnosis struct {
	opts DiagnosisOptions

	// Each is set by one check, for later ones.
	server   atomic.Pointer[diagnosedServer]
	extended atomic.Bool
	findings atomic.Pointer[breakage.Findings]

	dryRun struct {
		sync.Once
		set features.Set
		err error
	}
}

// diagnosedServer is an API server that has answered.
type diagnosedServer struct {
	kubernetes.Interface
	version *version.Version
	// node is nil in the diagnosis of a cluster.
	node *corev1.Node
}

// NewDiagnosis does no I/O.
func NewDiagnosis(opts DiagnosisOptions) *Diagnosis { return &Diagnosis{opts: opts} }

// NodeChecks are to be run once, and listed after the Driver's.
func (d *Diagnosis) NodeChecks() []doctor.Check {
	return append(d.apiChecks(),
		doctor.Check{Name: "kubelet", IfStuck: doctor.StuckDisk, Run: d.checkKubelet},
		doctor.Check{Name: "registration", Needs: "kubelet", After: doctor.DriverCheck, IfStuck: replaceDriverPod, Run: d.checkRegistration},
		doctor.Check{Name: "rivals", After: "api", IfStuck: stuckAPIServer, Run: d.checkOtherDrivers},
		doctor.Check{Name: "health-watch", Needs: "api", IfStuck: stuckAPIServer, Run: d.checkPause},
		doctor.Check{Name: "store", IfStuck: doctor.StuckDisk, Run: d.checkStore},
	)
}

// ClusterChecks are to be run once. Workloads then has the details.
func (d *Diagnosis) ClusterChecks() []doctor.Check {
	return append(d.apiChecks(),
		doctor.Check{Name: "standbys", Needs: "api", Limit: breakage.Limit, IfStuck: stuckAPIServer, Run: d.checkStandbys},
		doctor.Check{Name: "guard", Needs: "api", Limit: breakage.Limit, IfStuck: stuckAPIServer, Run: d.checkGuard},
		doctor.Check{Name: "compute-domains", Needs: "api", Limit: breakage.Limit, IfStuck: stuckAPIServer, Run: d.checkDomains},
		doctor.Check{Name: "workloads", Needs: "api", After: "extended-resources", Limit: breakage.Limit, IfStuck: stuckAPIServer, Run: d.checkWorkloads},
	)
}

func (d *Diagnosis) checkPause(context.Context) doctor.Outcome {
	if label := state.PauseLabel(d.server.Load().node); label != "" {
		return doctor.Warned("the Node has the label "+label+", so the GPUs' health is not watched while no container has one",
			"If the GPU Operator is not at work on this node, set the label back to true.")
	}
	return doctor.Passed("no label pauses the health watch")
}

// Workloads returns what moving the cluster to gpugraft would affect.
func (d *Diagnosis) Workloads() []doctor.Workload {
	if found := d.findings.Load(); found != nil {
		return found.Workloads
	}
	return nil
}

// OtherMode is Workloads for the mode that the options do not name. It reports false if none were listed.
func (d *Diagnosis) OtherMode() (doctor.OtherMode, bool) {
	found, mode := d.findings.Load(), doctor.DevicePluginMode
	if found == nil {
		return doctor.OtherMode{}, false
	}
	if d.opts.DevicePlugin {
		mode = doctor.DRAMode
	}
	return doctor.OtherMode{Mode: mode, Workloads: found.InOtherMode}, true
}

func (d *Diagnosis) checkWorkloads(ctx context.Context) doctor.Outcome {
	server := d.server.Load()
	set, err := d.sliceFeatures(ctx)
	found := breakage.Find(ctx, server.Interface, breakage.Options{
		Driver: d.opts.DriverName, Minor: server.version.Minor(), RefusedHandlers: d.opts.RefusedHandlers, DevicePlugin: d.opts.DevicePlugin,
		ExtendedResources: d.extended.Load() || d.opts.DevicePlugin && server.version.Minor() >= minorWithAllParts,
		Taints:            set.Taints || err != nil && server.version.Minor() >= minorWithAllParts,
	})
	d.findings.Store(&found)
	broken := 0
	for _, workload := range found.Workloads {
		if workload.Problems[0].Status == doctor.Fail {
			broken++
		}
	}
	var details, remedies []string
	if len(found.Workloads) > 0 {
		count := doctor.Count(len(found.Workloads), "object") + " may break"
		if broken > 0 {
			count = doctor.Count(broken, "object") + " would break"
		}
		details, remedies = []string{count}, []string{"Change each as its own remedy says, before its nodes move."}
	}
	for _, rule := range slices.Sorted(maps.Keys(found.Omitted)) {
		details = append(details, fmt.Sprintf("the warning %s also holds for %s", rule, doctor.Count(found.Omitted[rule], "other object")))
	}
	if err := errors.Join(found.MissedFailures, found.MissedWarnings); err != nil {
		details, remedies = append(details, "the list is not complete: "+err.Error()), append(remedies, "Use an account that may list these in all namespaces.")
	}
	switch detail, remedy := strings.Join(details, "; "), strings.Join(remedies, " "); {
	case broken > 0 || found.MissedFailures != nil:
		return doctor.Failed(detail, remedy)
	case detail != "":
		return doctor.Warned(detail, remedy)
	}
	return doctor.Passed("no pod, template, claim or class would break")
}

// Parts has the store's records, and what the API server knows of the node.
func (d *Diagnosis) Parts() []doctor.Part {
	return []doctor.Part{{Name: "store", Gather: d.gatherRecords}, {Name: "cluster", Gather: d.gatherCluster}}
}

// gatherCluster leaves labels and annotations out, since anyone may have put anything there.
func (d *Diagnosis) gatherCluster(ctx context.Context) ([]doctor.File, error) {
	server := d.server.Load()
	if server == nil {
		return nil, errors.New("the check api did not pass")
	}
	info := server.node.Status.NodeInfo
	versions, err := doctor.JSONFile("versions.json", map[string]string{
		"apiServer": server.version.String(), "kubelet": info.KubeletVersion, "runtime": info.ContainerRuntimeVersion, "kernel": info.KernelVersion, "os": info.OSImage,
	})
	files := []doctor.File{versions}
	published, listErr := server.slices(ctx)
	if d.opts.DevicePlugin && apierrors.IsNotFound(listErr) {
		listErr = nil
	}
	for _, slice := range published {
		if slice.Spec.Driver == d.opts.DriverName {
			slice.ObjectMeta = metav1.ObjectMeta{Name: slice.Name, Generation: slice.Generation, CreationTimestamp: slice.CreationTimestamp}
			file, encodeErr := doctor.JSONFile("slices/"+slice.Name+".json", slice)
			files, err = append(files, file), errors.Join(err, encodeErr)
		}
	}
	return files, errors.Join(err, listErr)
}

// slices returns the node's, of all drivers.
func (s *diagnosedServer) slices(ctx context.Context) ([]resourceapi.ResourceSlice, error) {
	list, err := draclient.New(s.Interface).ResourceSlices().List(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector(resourceapi.ResourceSliceSelectorNodeName, s.node.Name).String(),
	})
	if err != nil {
		return nil, fmt.Errorf("list the node's ResourceSlices: %w", err)
	}
	return list.Items, nil
}
