package daemon

import (
	"errors"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// A node keeps its slot in the budget only if the outcome says that we took its pod.
func TestADeleteWhoseReplyIsLostIsReadBack(t *testing.T) {
	old := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "datadog", Name: "agent-1", UID: "old"}}
	stopping, namesake := old.DeepCopy(), old.DeepCopy()
	stopping.DeletionTimestamp, namesake.UID = new(metav1.Now()), "other"
	for name, c := range map[string]struct {
		found   []runtime.Object
		deleted bool
	}{
		"the pod runs on":      {found: []runtime.Object{old}},
		"the pod is stopping":  {found: []runtime.Object{stopping}, deleted: true},
		"the pod is gone":      {deleted: true},
		"another has its name": {found: []runtime.Object{namesake}, deleted: true},
	} {
		t.Run(name, func(t *testing.T) {
			client := fake.NewClientset(c.found...)
			client.PrependReactor("delete", "pods", func(clienttesting.Action) (bool, runtime.Object, error) {
				return true, nil, errors.New("connection reset")
			})
			writer := podWriter{client: client, daemonSet: &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: old.Namespace}}}
			outcome := writer.do(t.Context(), plan.Job{Steps: []plan.Step{{Op: plan.Delete, Pod: view.OfPod(old)}}})
			if deleted := len(outcome.Deleted) > 0; deleted != c.deleted {
				t.Errorf("the pod counts as deleted: %t, want %t", deleted, c.deleted)
			}
		})
	}
}
