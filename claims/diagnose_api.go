package claims

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

const stuckAPIServer = "Check that the API server is up, and that the network and any NetworkPolicy let this machine or pod reach it."

// The first releases that have the chart's policies, that have DRA, and that have all its optional parts on.
const (
	minorWithPolicies = 30
	minorWithDRA      = 32
	minorWithAllParts = 36
)

// optionalPart is a feature gate of DRA that gpugraft can do without.
type optionalPart struct {
	gate, lost, otherwise string
	// since is the first release that has the gate.
	since int
}

// sliceFeatures makes one dry run for all the checks that ask.
func (d *Diagnosis) sliceFeatures(ctx context.Context) (features.Set, error) {
	d.dryRun.Do(func() {
		d.dryRun.set, d.dryRun.err = features.Detect(ctx, d.server.Load().Interface, d.opts.DriverName, cmp.Or(d.opts.NodeName, "any-node"))
	})
	return d.dryRun.set, d.dryRun.err
}

func (d *Diagnosis) apiChecks() []doctor.Check {
	api := doctor.Check{Name: "api", IfStuck: stuckAPIServer, Run: d.checkAPIServer}
	admission := doctor.Check{Name: "admission-policies", Needs: "api", IfStuck: stuckAPIServer, Run: d.checkAdmission}
	if d.opts.DevicePlugin {
		return []doctor.Check{api, admission}
	}
	inSlices := func(has func(features.Set) bool) func(context.Context) (bool, error) {
		return func(ctx context.Context) (bool, error) {
			set, err := d.sliceFeatures(ctx)
			return has(set), err
		}
	}
	optional := func(name string, part optionalPart, detect func(context.Context) (bool, error)) doctor.Check {
		return doctor.Check{Name: name, Needs: "dra", IfStuck: stuckAPIServer, Run: func(ctx context.Context) doctor.Outcome {
			on, err := detect(ctx)
			return part.judge(d.server.Load().version, on, err)
		}}
	}
	return []doctor.Check{
		api,
		{Name: "dra", Needs: "api", IfStuck: stuckAPIServer, Run: d.checkDRA},
		optional("partitions", optionalPart{"DRAPartitionableDevices", "MIG partitions cannot be cut to order", "set the chart's mig.layouts", 33},
			inSlices(func(s features.Set) bool { return s.Counters != features.NoCounters })),
		optional("device-taints", optionalPart{"DRADeviceTaints", "an unhealthy GPU is withdrawn and not tainted, so no claim can tolerate it", "leave it so", 33},
			inSlices(func(s features.Set) bool { return s.Taints })),
		optional("shares", optionalPart{"DRAConsumableCapacity", "separate claims cannot have shares of one GPU", "let the pods use one claim", 34},
			inSlices(func(s features.Set) bool { return s.Shares })),
		optional("extended-resources", optionalPart{"DRAExtendedResource", "pods with nvidia.com/gpu limits cannot run on gpugraft's nodes", "give those pods claims", 34},
			d.detectExtendedResources),
		admission,
	}
}

func (p optionalPart) judge(server *version.Version, on bool, err error) doctor.Outcome {
	detail := p.gate + " is off"
	switch {
	case apierrors.IsForbidden(err) && server.Minor() >= minorWithAllParts:
		return doctor.Passed(fmt.Sprintf("%s is on by default in %s; this account may not try it", p.gate, server))
	case apierrors.IsForbidden(err):
		detail += fmt.Sprintf(" by default in %s (this account may not try it)", server)
	case err != nil:
		return doctor.Warned(fmt.Sprintf("cannot tell whether %s is on: %v", p.gate, err), "See which admission policy or webhook refuses the dry run, and try again.")
	case on:
		return doctor.Passed(p.gate + " is on")
	}
	return doctor.Warned(detail+": "+p.lost, fmt.Sprintf("Switch that feature gate on in the control plane and the kubelets (from Kubernetes 1.%d; it is the default from 1.%d), or %s.", p.since, minorWithAllParts, p.otherwise))
}

// detectExtendedResources tries a DeviceClass, as the API server drops the field where the gate is off.
func (d *Diagnosis) detectExtendedResources(ctx context.Context) (on bool, err error) {
	server := d.server.Load()
	classes := draclient.New(server.Interface).DeviceClasses()
	kept, err := classes.Create(ctx, &resourceapi.DeviceClass{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "gpugraft-probe-"},
		Spec:       resourceapi.DeviceClassSpec{ExtendedResourceName: new("gpugraft.io/probe")},
	}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	if err == nil {
		on = kept.Spec.ExtendedResourceName != nil
	} else if list, listErr := classes.List(ctx, metav1.ListOptions{}); listErr == nil &&
		slices.ContainsFunc(list.Items, func(c resourceapi.DeviceClass) bool { return c.Spec.ExtendedResourceName != nil }) {
		on, err = true, nil
	}
	d.extended.Store(on || err != nil && server.version.Minor() >= minorWithAllParts)
	return on, err
}

func (d *Diagnosis) checkAPIServer(ctx context.Context) doctor.Outcome {
	client, err := d.opts.Connect()
	if err != nil {
		return doctor.FailedWith(err, "Give --kubeconfig a file that kubectl can use.")
	}
	if client == nil {
		return doctor.Skip("this is not a pod, and there is no --kubeconfig")
	}
	server := &diagnosedServer{Interface: client}
	info, err := client.Discovery().ServerVersionWithContext(ctx)
	if err == nil {
		server.version, err = version.ParseGeneric(info.GitVersion)
	}
	if err == nil && d.opts.NodeName != "" {
		if server.node, err = client.CoreV1().Nodes().Get(ctx, d.opts.NodeName, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			return doctor.Failed("the cluster has no Node named "+d.opts.NodeName, "Set --node-name to this node's name in `kubectl get nodes`.")
		}
	}
	switch {
	case apierrors.IsUnauthorized(err), apierrors.IsForbidden(err):
		return doctor.Failed("the API server refuses this account: "+err.Error(), "Renew the credentials. In the driver's pod, upgrade the chart to restore its ClusterRole.")
	case err != nil:
		return doctor.Failed("the API server does not answer: "+err.Error(), stuckAPIServer)
	}
	if d.server.Store(server); d.opts.DevicePlugin && server.version.Minor() < minorWithPolicies {
		return doctor.Failed(fmt.Sprintf("Kubernetes %s is too old", server.version), "Upgrade to Kubernetes 1.30 or later.")
	}
	return doctor.Passed("Kubernetes " + info.GitVersion + " answers")
}

// serves reports whether the API server has a resource.
func (s *diagnosedServer) serves(ctx context.Context, groupVersion, resource string) (bool, error) {
	list, err := s.Discovery().ServerResourcesForGroupVersionWithContext(ctx, groupVersion)
	if apierrors.IsNotFound(err) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("ask the API server for %s: %w", groupVersion, err)
	}
	return slices.ContainsFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Name == resource }), nil
}

func (d *Diagnosis) checkDRA(ctx context.Context) doctor.Outcome {
	const upgrade = "Upgrade to Kubernetes 1.32 or later. From 1.34, DRA is on by default. Or use --mode=device-plugin, which runs from 1.30."
	server := d.server.Load()
	if server.version.Minor() < minorWithDRA {
		return doctor.Failed(fmt.Sprintf("Kubernetes %s is too old", server.version), upgrade)
	}
	if server.node != nil {
		switch kubelet, err := version.ParseGeneric(server.node.Status.NodeInfo.KubeletVersion); {
		case err != nil:
		case kubelet.Minor() < minorWithDRA:
			return doctor.Failed(fmt.Sprintf("the node's kubelet, %s, is too old", kubelet), upgrade)
		case kubelet.Minor() == 34 && kubelet.Patch() < 2: // https://github.com/kubernetes/kubernetes/issues/133920
			return doctor.Failed(fmt.Sprintf("the node's kubelet, %s, is too old: it deadlocks once its connection to a DRA driver has been idle for 30 minutes", kubelet),
				"Upgrade the kubelet to 1.34.2 or later. Until then, restart it when pods with claims stay in ContainerCreating.")
		}
	}
	for _, api := range []string{"resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1"} {
		if served, err := server.serves(ctx, api, "resourceslices"); err != nil {
			return doctor.Failed(err.Error(), stuckAPIServer)
		} else if served {
			return doctor.Passed(api + " is served")
		}
	}
	return doctor.Failed("the API server does not serve resource.k8s.io",
		"On 1.32 and 1.33, give it --runtime-config=resource.k8s.io/v1beta1=true, and give it, the scheduler, the controller manager and every kubelet --feature-gates=DynamicResourceAllocation=true. From 1.34, remove the setting that switches DRA off. Or use --mode=device-plugin, which needs no DRA.")
}

func (d *Diagnosis) checkAdmission(ctx context.Context) doctor.Outcome {
	for _, policy := range []struct{ resource, lost, remedy string }{
		{"validatingadmissionpolicies", "the chart's own cannot be installed, and nothing keeps a driver pod to its node's slices",
			"Remove the API server's --runtime-config that switches them off, or set the chart's slicePolicy.create to false."},
		{"mutatingadmissionpolicies", "the label gpugraft.io/guard does nothing, and a container can start without its GPU while the driver is away",
			"Upgrade to Kubernetes 1.36, or write the guard into pods by hand: see docs/failures.md."},
	} {
		if served, err := d.server.Load().serves(ctx, "admissionregistration.k8s.io/v1", policy.resource); err != nil {
			return doctor.Failed(err.Error(), stuckAPIServer)
		} else if !served {
			return doctor.Warned("there are no "+policy.resource+": "+policy.lost, policy.remedy)
		} else if d.opts.DevicePlugin {
			return doctor.Passed("validating admission policies are served, and this mode guards its containers with no mutating one")
		}
	}
	return doctor.Passed("validating and mutating admission policies are served")
}
