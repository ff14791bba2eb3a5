package domain

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/gpugraft/gpugraft/internal/device"
)

// The records are ConfigMaps in gpugraft's namespace, where no tenant can write.
const (
	RecordLabel = "gpugraft.io/compute-domains"

	AssignmentsName = "gpugraft-channels"
	// ReportPrefix comes before a node's name, and CliquePrefix before a clique's ID.
	ReportPrefix = "gpugraft-node-"
	CliquePrefix = "gpugraft-clique-"

	// dataKey has the format's version, which changes only when an older release must not act on a record.
	dataKey = "v1.json"
)

const (
	// LastChannel is the highest that is assigned. Channel 0 never is, since other tools take it by default.
	LastChannel = 2047
	// NameLength is how much of a domain's name an Assignment has, so that all fit into one ConfigMap.
	NameLength = 63
)

// Assignment ties a channel to one claim template of a domain.
type Assignment struct {
	Namespace string `json:"namespace"`
	device.Channel
	// Retiring is set once neither the domain nor a claim of it exists. No node gives the channel out any more.
	Retiring bool `json:"retiring,omitempty"`
}

// Assignments has all channels in one object, so that two controllers cannot both give one out.
type Assignments struct {
	// Last is the channel that was assigned last. The search goes on from there, so a freed one comes up last.
	Last     int          `json:"last"`
	Channels []Assignment `json:"channels"`
}

// Report is what a node says of itself.
type Report struct {
	Clique  string     `json:"clique,omitempty"`
	Address netip.Addr `json:"address,omitzero"`
	// Channels is how many its kernel module has, or 0 where that is not known.
	Channels int `json:"channels,omitempty"`
	// Supervised is set if it needs a place in its clique, for a daemon that gpugraft runs.
	Supervised bool `json:"supervised,omitempty"`
	// Index is that of the daemon that it runs.
	Index *int `json:"index,omitempty"`
	// Problem says why it would not serve a new pod.
	Problem string `json:"problem,omitempty"`
	// Held are the channels that its claims and containers have.
	Held []Assignment `json:"held,omitempty"`
	// PreparedAt makes each Prepare a write, which fails any other that was worked out before it.
	PreparedAt time.Time `json:"preparedAt,omitzero"`
}

// Clique gives each of its nodes an index, which stays for as long as the node does.
type Clique struct {
	Places []Place `json:"places"`
}

// Place is one index of a clique. It is zero while no node has it.
type Place struct {
	Node    string     `json:"node,omitempty"`
	Address netip.Addr `json:"address,omitzero"`
}

// Record is what a ConfigMap can hold.
type Record interface{ Assignments | Report | Clique }

// Decode returns the zero value for a ConfigMap that is nil.
func Decode[R Record](object *corev1.ConfigMap) (record R, err error) {
	if object == nil {
		return record, nil
	}
	if err := json.Unmarshal([]byte(object.Data[dataKey]), &record); err != nil {
		return *new(R), fmt.Errorf("the ConfigMap %s/%s is damaged, or of a later release; delete it to have it made anew: %w", object.Namespace, object.Name, err)
	}
	return record, nil
}

// Fetch returns a ConfigMap as it is at this moment, or nil if there is none.
func Fetch(ctx context.Context, client typedcorev1.ConfigMapInterface, name string) (*corev1.ConfigMap, error) {
	switch object, err := client.Get(ctx, name, metav1.GetOptions{}); {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("get the ConfigMap %s: %w", name, err)
	default:
		return object, nil
	}
}

// Encode returns the ConfigMap for a record.
func Encode[R Record](name string, record R, owners ...metav1.OwnerReference) *corev1.ConfigMap {
	data, _ := json.Marshal(record) // None of its fields can fail.
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{RecordLabel: "record"}, OwnerReferences: owners},
		Data:       map[string]string{dataKey: string(data)},
	}
}

// Store writes a record, unless it is what was has already. It fails if the ConfigMap is no longer was, which is nil for none.
func Store[R Record](ctx context.Context, client typedcorev1.ConfigMapInterface, name string, was *corev1.ConfigMap, record R, owners ...metav1.OwnerReference) error {
	if Holds(was, record) {
		return nil
	}
	var err error
	if object := Encode(name, record, owners...); was == nil {
		_, err = client.Create(ctx, object, metav1.CreateOptions{})
	} else {
		object.UID, object.ResourceVersion = was.UID, was.ResourceVersion
		_, err = client.Update(ctx, object, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("write the ConfigMap %s: %w", name, err)
	}
	return nil
}

// Holds reports whether a ConfigMap has just this record.
func Holds[R Record](object *corev1.ConfigMap, record R) bool {
	return object != nil && object.Data[dataKey] == Encode("", record).Data[dataKey]
}

// IsStale reports whether a write has failed because another came first.
func IsStale(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
