package cli

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// The controller never answers in these cases. The times are those of a simulated clock.
func TestHowLongReleaseWaitsForTheController(t *testing.T) {
	key, configMap := config.Key{Namespace: "datadog", Name: "agent"}, config.Key{Namespace: "datadog", Name: "settings"}
	stored := stateWithARecord(t, key, configMap)
	forbidden := apierrors.NewForbidden(corev1.Resource("it"), "", errors.New("no permission"))
	renewed := func() string { return time.Now().String() }
	for name, c := range map[string]struct {
		lease              func() (version string) // nil if nobody holds it
		leaseErr, stateErr error
		gone               bool
		waits              time.Duration
		says               string
	}{
		"nobody holds the Lease":         {waits: 5 * time.Second},
		"the leader has crashed":         {lease: func() string { return "1" }, waits: 10 * time.Second},
		"the leader runs":                {lease: renewed, waits: 100 * time.Second, says: "none has come for [datadog/agent]"},
		"reads of the Lease fail":        {leaseErr: errors.New("connection refused"), waits: 100 * time.Second, says: "none has come"},
		"we may not read the Lease":      {leaseErr: forbidden, waits: 5 * time.Second, says: "no permission"},
		"we may not read the state":      {lease: renewed, stateErr: forbidden, waits: 5 * time.Second, says: "no permission"},
		"the DaemonSet cannot be stored": {lease: renewed, gone: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				objects := []runtime.Object{stored}
				if !c.gone {
					objects = append(objects, &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{
						Namespace: key.Namespace, Name: key.Name, Annotations: map[string]string{names.Owner: configMap.String()},
					}})
				}
				client := fake.NewClientset(objects...)
				client.PrependReactor("get", "configmaps", func(clienttesting.Action) (bool, runtime.Object, error) {
					return c.stateErr != nil, nil, c.stateErr
				})
				client.PrependReactor("get", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
					var lease coordinationv1.Lease
					if c.lease != nil {
						lease.ResourceVersion, lease.Spec.HolderIdentity = c.lease(), new("leader")
					}
					return true, &lease, c.leaseErr
				})
				var said strings.Builder
				s, began := &session{IOStreams: genericiooptions.IOStreams{ErrOut: &said}, client: client, key: configMap}, time.Now()
				if err := s.withdraw(t.Context(), []config.Key{key}, "uid"); err != nil {
					t.Fatal(err)
				}
				if waited := time.Since(began); waited != c.waits || !strings.Contains(said.String(), c.says) || c.says == "" && said.Len() > 0 {
					t.Errorf("it waited %s and said %q; want %s and %q", waited, &said, c.waits, c.says)
				}
			})
		})
	}
}

// stateWithARecord also reads the state once: its decoder is made on first use, and that must not be under a simulated clock.
func stateWithARecord(t *testing.T, key, configMap config.Key) *corev1.ConfigMap {
	t.Helper()
	record, err := state.NewRecord(patch.JSON(plan.NewRecord(plan.NewRevision(&corev1.PodTemplateSpec{}), time.Now())))
	if err != nil {
		t.Fatal(err)
	}
	stored := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: configMap.Namespace, Name: names.State(configMap.Name)}}
	if err := (&state.State{Records: map[config.Key]state.Record{key: record}, Blocked: map[config.Key]string{key: "admission refuses it"}}).Encode(stored); err != nil {
		t.Fatal(err)
	}
	if _, err := state.Decode(stored); err != nil {
		t.Fatal(err)
	}
	return stored
}
