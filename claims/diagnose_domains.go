package claims

import (
	"context"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	resourceapi "k8s.io/api/resource/v1"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/claims/internal/controller"
	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/internal/domain"
	"github.com/gpugraft/gpugraft/internal/paged"
)

// leaseAge is far past a renewal, and allows for clocks that differ.
const leaseAge = 2 * time.Minute

// checkDomains says whose controller looks after the ComputeDomains, and which of those cannot work.
func (d *Diagnosis) checkDomains(ctx context.Context) doctor.Outcome {
	server := d.server.Load()
	var own, nvidias, leads bool
	if err := paged.Each(ctx, "DeviceClasses", draclient.New(server.Interface).DeviceClasses().List, func(class *resourceapi.DeviceClass) {
		own, nvidias = own || domain.IsOwnClass(class), nvidias || domain.IsNVIDIAsClass(class)
	}); err != nil {
		return doctor.Skip(fmt.Sprint("cannot ", err))
	}
	switch {
	case !own:
		return doctor.Skip("gpugraft's compute domains are switched off")
	case nvidias:
		return doctor.Warned("NVIDIA's chart still has its classes for compute domains, so gpugraft's controller stands back",
			"Switch resources.computeDomains.enabled off in that chart, and then upgrade gpugraft's release again.")
	}
	leasesErr := paged.Each(ctx, "Leases", paged.Selecting(server.CoordinationV1().Leases("").List, "", "metadata.name="+controller.LeaseName), func(lease *coordinationv1.Lease) {
		leads = leads || lease.Spec.HolderIdentity != nil && *lease.Spec.HolderIdentity != "" && lease.Spec.RenewTime != nil && time.Since(lease.Spec.RenewTime.Time) < leaseAge
	})
	domains, err := domain.List(ctx, server.Interface, "")
	if err = errors.Join(leasesErr, err); err != nil {
		return doctor.Skip(fmt.Sprint("cannot ", err))
	} else if !leads {
		return doctor.Failed("no controller holds the Lease "+controller.LeaseName+", so new domains get no channel", "See the pods and the log of the Deployment gpugraft-controller.")
	}
	var troubled []string
	first, silent := "", false
	for _, found := range domains {
		silent = silent || found.Status.Status != "" && len(found.Status.Conditions) == 0
		if trouble := found.Trouble(); trouble != "" {
			if troubled = append(troubled, found.Namespace+"/"+found.Name); first == "" {
				first = troubled[0] + ": " + trouble
			}
		}
	}
	switch {
	case len(troubled) > 0:
		return doctor.Warned(listOf("domain", troubled)+" cannot work; "+first, "kubectl describe computedomain gives each one's reason.")
	case silent:
		return doctor.Warned("the definition of ComputeDomain is NVIDIA's, which drops the condition that says why a domain is not ready",
			"Apply gpugraft's, as docs/compute-domains.md says. Until then, the domain's Events give the reason.")
	}
	return doctor.Passed("the controller looks after " + doctor.Count(len(domains), "domain"))
}
