package controller

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

func newDomain(name string) *domain.ComputeDomain {
	d := &domain.ComputeDomain{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name, UID: types.UID("uid-" + name)}, Spec: domain.Spec{Channel: &domain.Channel{}}}
	d.Spec.Channel.Template.Name = name
	return d
}

// assignments reads words such as 1=a, or 2=b- for one that is retiring.
func assignments(text string) (all []domain.Assignment) {
	for word := range strings.FieldsSeq(text) {
		name, retiring := strings.CutSuffix(word[2:], "-")
		all = append(all, domain.Assignment{Namespace: "team", Channel: device.Channel{Number: int(word[0] - '0'), Domain: name, DomainUID: "uid-" + name}, Retiring: retiring})
	}
	return all
}

func TestChannelsAreAssignedInTurnAndKeptWhileNeeded(t *testing.T) {
	for name, c := range map[string]struct {
		last                              int
		was, domains, claimed, held, want string
	}{
		"the first":                              {0, "", "a b", "", "", "1=a 2=b"},
		"a freed one comes last":                 {2, "2=b", "b c d e", "", "", "1=e 2=b 3=c 4=d"},
		"the oldest has the last one":            {3, "1=a 2=b 3=c", "a b c d e", "", "", "1=a 2=b 3=c 4=d"},
		"a retiring one is not free":             {4, "1=a- 2=b 3=c 4=d", "b c d e", "", "", "1=a- 2=b 3=c 4=d"},
		"a claim outlasts its domain":            {2, "1=a 2=b", "", "a", "", "1=a 2=b-"},
		"a stale cache has missed a domain":      {1, "1=a-", "a", "", "", "1=a"},
		"the record was lost under jobs":         {0, "", "new a", "b", "1=a 2=b 3=gone", "1=a 2=b 3=gone- 4=new"},
		"a node has an older channel":            {2, "2=a", "a", "", "1=a", "1=a- 2=a"},
		"a node's word does not beat the record": {1, "1=a", "a b", "", "1=b", "1=a 2=b"},
	} {
		now, held := &cluster{claims: map[domainKey][]*claim{}}, map[int]domain.Assignment{}
		for name := range strings.FieldsSeq(c.domains) {
			now.domains = append(now.domains, newDomain(name))
		}
		for name := range strings.FieldsSeq(c.claimed) {
			now.claims[keyOf(newDomain(name))] = []*claim{{}}
		}
		for _, a := range assignments(c.held) {
			held[a.Number] = a
		}
		next := now.assign(domain.Assignments{Last: c.last, Channels: assignments(c.was)}, held, 4, nil)
		assert.Equal(t, assignments(c.want), next.Channels, name)
		assert.Equal(t, next, now.assign(next, held, 4, nil), "%s, once more", name)
	}
}

func TestAllChannelsLastOnlyWhileTheNamespaceIsListed(t *testing.T) {
	now := &cluster{domains: []*domain.ComputeDomain{newDomain("all"), newDomain("one")}}
	now.domains[0].Spec.Channel.AllocationMode = domain.All
	var assigned domain.Assignments
	for _, namespace := range []string{"other", "team", "other"} {
		assigned = now.assign(assigned, nil, 4, []string{namespace})
		assert.Equal(t, []bool{namespace == "team", false}, []bool{assigned.Channels[0].All, assigned.Channels[1].All})
	}
}

func TestEveryChannelFitsIntoOneConfigMapUnderTheLongestNames(t *testing.T) {
	now := &cluster{}
	for i := range 65 {
		d := newDomain(strings.Repeat("d", 253))
		d.Namespace, d.UID, d.Spec = strings.Repeat("n", 63), types.UID(fmt.Sprintf("%036d", i)), domain.Spec{Channels: make([]domain.Channel, maxChannels)}
		for j := range d.Spec.Channels {
			d.Spec.Channels[j].Template.Name = fmt.Sprintf("%0253d", j)
		}
		now.domains = append(now.domains, d)
	}
	retired := new(cluster).assign(now.assign(domain.Assignments{}, nil, domain.LastChannel, nil), nil, domain.LastChannel, nil)
	require.Len(t, retired.Channels, domain.LastChannel)
	data, err := json.Marshal(retired)
	require.NoError(t, err)
	assert.Less(t, len(data), corev1.MaxSecretSize, "a ConfigMap has the same limit")
}

func TestNodeKeepsItsIndex(t *testing.T) {
	// In a list of nodes, _ is an unused index. A member may have the index of its daemon after an @, and a channel with a +.
	for name, c := range map[string]struct {
		was, members string
		size         int
		want         string
	}{
		"the first":                     {"", "b a", 3, "a b _"},
		"one leaves, and another comes": {"a b c", "c b d", 3, "d b c"},
		"the clique is full":            {"a b", "a b c", 2, "a b"},
		"the record was lost":           {"", "a b@0+ c@2", 3, "b a c"},
		"another size waits for a job":  {"a b", "a+ b c", 3, "a b"},
		"and then holds":                {"_ a b", "a b", 2, "b a"},
	} {
		parse := func(text string) (clique domain.Clique) {
			for node := range strings.FieldsSeq(text) {
				if clique.Places = append(clique.Places, domain.Place{}); node != "_" {
					clique.Places[len(clique.Places)-1] = domain.Place{Node: node, Address: netip.AddrFrom4([4]byte{10, 0, 0, node[0]})}
				}
			}
			return clique
		}
		members := map[string]domain.Report{}
		for word := range strings.FieldsSeq(c.members) {
			report := domain.Report{Address: parse(word).Places[0].Address}
			if strings.Contains(word, "@") {
				report.Index = new(int(word[2] - '0'))
			}
			if slices.Contains([]byte(word), '+') {
				report.Held = assignments("1=job")
			}
			members[word[:1]] = report
		}
		assert.Equal(t, parse(c.want), place(parse(c.was), members, c.size), name)
	}
}
