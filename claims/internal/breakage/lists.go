package breakage

import (
	"context"
	"errors"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/claims/internal/pods"
)

// visitAll goes from what is referred to, to what refers to it.
func (f *finder) visitAll(ctx context.Context, client kubernetes.Interface) error {
	dra, apps, batch := draclient.New(client), client.AppsV1(), client.BatchV1()
	return errors.Join(
		Each(ctx, "RuntimeClasses", client.NodeV1().RuntimeClasses().List, func(c *nodev1.RuntimeClass) { f.handlers[c.Name] = c.Handler }),
		Each(ctx, "DeviceClasses", dra.DeviceClasses().List, f.visitClass),
		Each(ctx, "ResourceClaimTemplates", dra.ResourceClaimTemplates("").List, func(t *resourceapi.ResourceClaimTemplate) {
			f.visitClaim(templateKind, t.ObjectMeta, t.Spec.Spec.Devices)
		}),
		Each(ctx, "ResourceClaims", dra.ResourceClaims("").List, func(c *resourceapi.ResourceClaim) { f.visitClaim(claimKind, c.ObjectMeta, c.Spec.Devices) }),
		Each(ctx, "Deployments", apps.Deployments("").List, func(d *appsv1.Deployment) { f.visitTemplate("Deployment", d.ObjectMeta, d.Spec.Template) }),
		Each(ctx, "StatefulSets", apps.StatefulSets("").List, func(s *appsv1.StatefulSet) { f.visitTemplate("StatefulSet", s.ObjectMeta, s.Spec.Template) }),
		Each(ctx, "DaemonSets", apps.DaemonSets("").List, func(d *appsv1.DaemonSet) { f.visitTemplate("DaemonSet", d.ObjectMeta, d.Spec.Template) }),
		Each(ctx, "CronJobs", batch.CronJobs("").List, func(c *batchv1.CronJob) { f.visitTemplate("CronJob", c.ObjectMeta, c.Spec.JobTemplate.Spec.Template) }),
		Each(ctx, "Jobs", batch.Jobs("").List, f.visitJob),
		Each(ctx, "Pods", client.CoreV1().Pods("").List, func(p *corev1.Pod) {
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

type lister[P runtime.Object] func(context.Context, metav1.ListOptions) (P, error)

// selecting has the API server leave out what does not match.
func selecting[P runtime.Object](list lister[P], labels, fields string) lister[P] {
	return func(ctx context.Context, options metav1.ListOptions) (P, error) {
		options.LabelSelector, options.FieldSelector = labels, fields
		return list(ctx, options)
	}
}

// Each visits a list's items. A kind that is not served has none.
func Each[P runtime.Object, Item runtime.Object](ctx context.Context, kinds string, list lister[P], visit func(Item)) error {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return list(ctx, options)
	})
	pages.PageBufferSize = 0
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		visit(item.(Item))
		return nil
	})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("list the %s: %w", kinds, err)
	}
	return nil
}
