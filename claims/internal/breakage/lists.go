package breakage

import (
	"context"
	"errors"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/internal/paged"
)

// visitAll goes from what is referred to, to what refers to it.
func (f *finder) visitAll(ctx context.Context, client kubernetes.Interface) error {
	dra, apps, batch := draclient.New(client), client.AppsV1(), client.BatchV1()
	return errors.Join(
		paged.Each(ctx, "RuntimeClasses", client.NodeV1().RuntimeClasses().List, func(c *nodev1.RuntimeClass) { f.handlers[c.Name] = c.Handler }),
		paged.Each(ctx, "DeviceClasses", dra.DeviceClasses().List, f.visitClass),
		paged.Each(ctx, "ResourceClaimTemplates", dra.ResourceClaimTemplates("").List, func(t *resourceapi.ResourceClaimTemplate) {
			f.visitClaim(templateKind, t.ObjectMeta, t.Spec.Spec.Devices)
		}),
		paged.Each(ctx, "ResourceClaims", dra.ResourceClaims("").List, func(c *resourceapi.ResourceClaim) { f.visitClaim(claimKind, c.ObjectMeta, c.Spec.Devices) }),
		paged.Each(ctx, "Deployments", apps.Deployments("").List, func(d *appsv1.Deployment) { f.visitTemplate("Deployment", d.ObjectMeta, d.Spec.Template) }),
		paged.Each(ctx, "StatefulSets", apps.StatefulSets("").List, func(s *appsv1.StatefulSet) { f.visitTemplate("StatefulSet", s.ObjectMeta, s.Spec.Template) }),
		paged.Each(ctx, "DaemonSets", apps.DaemonSets("").List, func(d *appsv1.DaemonSet) { f.visitTemplate("DaemonSet", d.ObjectMeta, d.Spec.Template) }),
		paged.Each(ctx, "CronJobs", batch.CronJobs("").List, func(c *batchv1.CronJob) { f.visitTemplate("CronJob", c.ObjectMeta, c.Spec.JobTemplate.Spec.Template) }),
		paged.Each(ctx, "Jobs", batch.Jobs("").List, f.visitJob),
		paged.Each(ctx, "Pods", client.CoreV1().Pods("").List, func(p *corev1.Pod) {
			if pods.Live(p) {
				f.note(f.ownerOf("Pod", p.ObjectMeta), 1, f.podProblems(p))
			}
		}),
	)
}

func (f *finder) visitJob(job *batchv1.Job) {
	if metav1.GetControllerOfNoCopy(job) != nil {
		f.jobOwners[objectOf("Job", job.ObjectMeta)] = f.ownerOf("Job", job.ObjectMeta)
	}
	if !slices.ContainsFunc(job.Status.Conditions, func(c batchv1.JobCondition) bool {
		return (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue
	}) {
		f.visitTemplate("Job", job.ObjectMeta, job.Spec.Template)
	}
}
