// Package domain has NVIDIA's ComputeDomain, and the records that gpugraft's controller and
// nodes keep of it. docs/compute-domains.md describes both.
package domain

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
)

// NVIDIA's names.
const (
	APIVersion = "resource.nvidia.com/v1beta1"
	Kind       = "ComputeDomain"
	ConfigKind = "ComputeDomainChannelConfig"

	// DefaultClass serves spec.channel, and ChannelClass spec.channels. Only NVIDIA's own daemons use DaemonClass.
	DefaultClass = "compute-domain-default-channel.nvidia.com"
	ChannelClass = "compute-domain-channel.nvidia.com"
	DaemonClass  = "compute-domain-daemon.nvidia.com"

	// The allocation modes.
	Single = "Single"
	All    = "All"

	// The states of a domain and of its nodes. The first is also the type of its condition.
	Ready    = "Ready"
	NotReady = "NotReady"
)

// Resource is that of ComputeDomains.
var Resource = schema.FromAPIVersionAndKind(APIVersion, Kind).GroupVersion().WithResource("computedomains")

// WaitingForNodes is the one reason of a domain that is not ready with nothing amiss.
const WaitingForNodes = "WaitingForNodes"

// ComputeDomain is a set of pods that may share GPU memory.
type ComputeDomain struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              Spec   `json:"spec"`
	Status            Status `json:"status"`
}

// Spec never changes. It has either a Channel or Channels.
type Spec struct {
	NumNodes int       `json:"numNodes"`
	Channel  *Channel  `json:"channel,omitempty"`
	Channels []Channel `json:"channels,omitempty"`
}

// Channel asks for a claim template, whose claims all get one channel.
type Channel struct {
	Template struct {
		Name string `json:"name"`
	} `json:"resourceClaimTemplate"`
	AllocationMode string `json:"allocationMode,omitempty"`
}

// Status has no optional field, so that it can be a merge patch. NVIDIA's definition drops the conditions.
type Status struct {
	Status     string             `json:"status"`
	Nodes      []Node             `json:"nodes"`
	Conditions []metav1.Condition `json:"conditions"`
}

// Node is one on which a claim of the domain is allocated.
type Node struct {
	Name      string `json:"name"`
	IPAddress string `json:"ipAddress"`
	CliqueID  string `json:"cliqueID"`
	Index     int    `json:"index"`
	Status    string `json:"status"`
}

// Config is the opaque config of a claim for a channel. Tenants can write it, so it proves nothing.
type Config struct {
	APIVersion     string `json:"apiVersion"`
	Kind           string `json:"kind"`
	DomainID       string `json:"domainID"`
	AllocationMode string `json:"allocationMode,omitempty"`
	ChannelRef     string `json:"channelRef,omitempty"`
}

// Templates returns the name of each, and the config of its claims.
func (d *ComputeDomain) Templates() (names []string, configs []Config) {
	config := Config{APIVersion: APIVersion, Kind: ConfigKind, DomainID: string(d.UID)}
	if channel := d.Spec.Channel; channel != nil {
		config.AllocationMode = channel.AllocationMode
		return []string{channel.Template.Name}, []Config{config}
	}
	for _, channel := range d.Spec.Channels {
		config.ChannelRef = channel.Template.Name
		names, configs = append(names, channel.Template.Name), append(configs, config)
	}
	return names, configs
}

// Trouble returns the controller's word on why a domain cannot work, or "".
func (d *ComputeDomain) Trouble() string {
	if c := meta.FindStatusCondition(d.Status.Conditions, Ready); c != nil && c.Status == metav1.ConditionFalse && c.Reason != WaitingForNodes {
		return c.Message
	}
	return ""
}

// IsOwnClass reports whether a DeviceClass is one of those for channels, and was made by gpugraft's chart.
func IsOwnClass(class metav1.Object) bool {
	return slices.Contains([]string{DefaultClass, ChannelClass}, class.GetName()) && class.GetLabels()["app.kubernetes.io/name"] == "gpugraft"
}

// IsNVIDIAsClass reports whether a DeviceClass shows that NVIDIA's chart has compute domains switched on, and so runs its controller.
func IsNVIDIAsClass(class metav1.Object) bool {
	return slices.Contains([]string{DefaultClass, ChannelClass, DaemonClass}, class.GetName()) && !IsOwnClass(class)
}

// List returns those of a namespace, or with "" of all. A cluster that lacks the definition has none.
func List(ctx context.Context, client kubernetes.Interface, namespace string) ([]ComputeDomain, error) {
	at := path.Join("/apis", APIVersion)
	if namespace != "" {
		at = path.Join(at, "namespaces", namespace)
	}
	var list struct{ Items []ComputeDomain }
	data, err := client.Discovery().RESTClient().Get().AbsPath(at, Resource.Resource).SetHeader("Accept", "application/json").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(data, &list)
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("list the ComputeDomains: %w", err)
	}
	return list.Items, nil
}
