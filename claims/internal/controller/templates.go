package controller

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

// NVIDIA's labels and finalizer, so that either controller can take over the other's templates.
// gpugraft sets no finalizer, so nothing is stuck while it is away.
const (
	domainLabel = "resource.nvidia.com/computeDomain"
	targetLabel = "resource.nvidia.com/computeDomainTarget"
	workload    = "Workload"
	finalizer   = domainLabel
)

// refusalMemory is how long a template that the API server has refused is not tried again.
const refusalMemory = 30 * time.Second

// ownerOf returns the UID of the domain that a template is for, or "".
func ownerOf(template *resourceapi.ResourceClaimTemplate) string {
	if template.Labels[targetLabel] != workload {
		return ""
	}
	return template.Labels[domainLabel]
}

// domainOf returns nil if that has gone.
func (now *cluster) domainOf(template *resourceapi.ResourceClaimTemplate) *domain.ComputeDomain {
	return now.living[domainKey{template.Namespace, ownerOf(template)}]
}

// errLeftover puts off a domain that was made anew, until its predecessor's template has gone.
var errLeftover = errors.New("an old template is being deleted")

// trimTemplate keeps only the name of one that is no domain's.
func trimTemplate(served *resourceapi.ResourceClaimTemplate) *resourceapi.ResourceClaimTemplate {
	if ownerOf(served) == "" {
		return &resourceapi.ResourceClaimTemplate{ObjectMeta: identity(served.ObjectMeta)}
	}
	served.ManagedFields = nil
	return served
}

func ownerReference(d *domain.ComputeDomain) metav1.OwnerReference {
	return metav1.OwnerReference{APIVersion: domain.APIVersion, Kind: domain.Kind, Name: d.Name, UID: d.UID}
}

func classOf(config domain.Config) string {
	if config.ChannelRef != "" {
		return domain.ChannelClass
	}
	return domain.DefaultClass
}

func newTemplate(d *domain.ComputeDomain, name string, config domain.Config) *resourceapi.ResourceClaimTemplate {
	const request = "channel"
	parameters, _ := json.Marshal(config) // It has only strings.
	return &resourceapi.ResourceClaimTemplate{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: map[string]string{domainLabel: string(d.UID), targetLabel: workload}, OwnerReferences: []metav1.OwnerReference{ownerReference(d)},
		},
		Spec: resourceapi.ResourceClaimTemplateSpec{Spec: resourceapi.ResourceClaimSpec{Devices: resourceapi.DeviceClaim{
			Requests: []resourceapi.DeviceRequest{{Name: request, Exactly: &resourceapi.ExactDeviceRequest{DeviceClassName: classOf(config)}}},
			Config: []resourceapi.DeviceClaimConfiguration{{Requests: []string{request}, DeviceConfiguration: resourceapi.DeviceConfiguration{
				Opaque: &resourceapi.OpaqueDeviceConfiguration{Driver: device.ChannelDriver, Parameters: runtime.RawExtension{Raw: parameters}},
			}}},
		}}},
	}
}

// ensureTemplate makes one even for a domain with a problem, so that its pods get as far as being told of that.
func (c *Controller) ensureTemplate(ctx context.Context, now *cluster, d *domain.ComputeDomain, name string, config domain.Config) (*problem, error) {
	if existing := c.templates.Get(d.Namespace, name); existing != nil {
		if ownerOf(existing) == string(d.UID) {
			return nil, nil
		} else if ownerOf(existing) != "" && now.domainOf(existing) == nil && (existing.DeletionTimestamp == nil || len(withoutFinalizer(existing)) == 0) {
			return nil, errLeftover
		}
		return &problem{"TemplateNameTaken", fmt.Sprintf("another ResourceClaimTemplate is named %s, and pods that name it do not join this domain; delete that one, or make the domain anew with another name", name)}, nil
	}
	key := string(d.UID) + "/" + name
	if last, lately := c.refused.Get(key); lately {
		return last.(*problem), nil
	}
	_, err := c.dra.ResourceClaimTemplates(d.Namespace).Create(ctx, newTemplate(d, name, config), metav1.CreateOptions{})
	if err == nil || domain.IsStale(err) {
		return nil, err
	}
	refusal := &problem{"TemplateNotCreated", fmt.Sprintf("the ResourceClaimTemplate %s could not be created: %v", name, err)}
	c.refused.Set(key, refusal, refusalMemory)
	return refusal, nil
}

func withoutFinalizer(object metav1.Object) []string {
	return slices.DeleteFunc(slices.Clone(object.GetFinalizers()), func(name string) bool { return name == finalizer })
}

// tidy takes over what NVIDIA's controller has made, and deletes the templates of domains that have gone.
func (c *Controller) tidy(ctx context.Context, now *cluster) error {
	untidy := slices.DeleteFunc(c.templates.All(), func(template *resourceapi.ResourceClaimTemplate) bool {
		settled := template.DeletionTimestamp != nil || now.domainOf(template) != nil && len(template.OwnerReferences) > 0
		return ownerOf(template) == "" || settled && !slices.Contains(template.Finalizers, finalizer)
	})
	templatesErr := each(ctx, untidy, func(ctx context.Context, template *resourceapi.ResourceClaimTemplate) error {
		client, owner := c.dra.ResourceClaimTemplates(template.Namespace), now.domainOf(template)
		if owner == nil && !slices.Contains(template.Finalizers, finalizer) {
			return client.Delete(ctx, template.Name, *metav1.NewPreconditionDeleteOptions(string(template.UID)))
		}
		template = template.DeepCopy()
		if template.Finalizers = withoutFinalizer(template); owner != nil && len(template.OwnerReferences) == 0 {
			template.OwnerReferences = []metav1.OwnerReference{ownerReference(owner)}
		}
		_, err := client.Update(ctx, template, metav1.UpdateOptions{})
		return err
	})
	held := slices.DeleteFunc(c.domains.All(), func(d *domain.ComputeDomain) bool { return !slices.Contains(d.Finalizers, finalizer) })
	return errors.Join(templatesErr, each(ctx, held, func(ctx context.Context, d *domain.ComputeDomain) error {
		_, err := c.patch(ctx, d, patch{Metadata: patchedMetadata{Finalizers: new(withoutFinalizer(d))}})
		return err
	}))
}

// patch is a merge patch of a domain. Unlike an update, it keeps the fields that a later definition may have.
type patch struct {
	Metadata patchedMetadata `json:"metadata"`
	Status   *domain.Status  `json:"status,omitempty"`
}

type patchedMetadata struct {
	ResourceVersion string    `json:"resourceVersion,omitempty"`
	Finalizers      *[]string `json:"finalizers,omitempty"`
}

func (c *Controller) patch(ctx context.Context, d *domain.ComputeDomain, change patch, subresources ...string) (*domain.ComputeDomain, error) {
	change.Metadata.ResourceVersion = d.ResourceVersion
	data, err := json.Marshal(change)
	if err != nil {
		return nil, err
	}
	stored, err := c.opts.Dynamic.Resource(domain.Resource).Namespace(d.Namespace).Patch(ctx, d.Name, types.MergePatchType, data, metav1.PatchOptions{FieldValidation: metav1.FieldValidationIgnore}, subresources...)
	if err != nil {
		return nil, err
	}
	return typed(stored), nil
}
