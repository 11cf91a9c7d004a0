package untaint

import (
	"errors"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/record"
)

func TestAWaitShowsARefusalOnlyIfThatWasTheLastAnswer(t *testing.T) {
	refusal := apierrors.NewForbidden(corev1.Resource("nodes"), "due", errors.New("no"))
	for last, want := range map[error]Phase{refusal: Blocked, apierrors.NewInternalError(errors.New("down")): Opening} {
		f, _ := someFirstPods(t)
		var answer error
		client := fake.NewClientset()
		client.PrependReactor("patch", "nodes", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, answer })
		f.Client, f.Events, f.metrics = client, &record.FakeRecorder{}, newMetrics(prometheus.NewRegistry())
		o := newOpener(f.scope)
		for _, answer = range []error{refusal, last} {
			if err := o.sync(t.Context(), "due"); !errors.Is(err, answer) {
				t.Fatalf("got %v, want %v", err, answer)
			}
		}

		o.firstPods.failsToOpen("due")
		if !o.firstPods.beginCreate("due", absentAgent) {
			t.Fatal("no create may begin, so the opening has nothing to wait for")
		}
		err := o.sync(t.Context(), "due")
		if got := o.decisions()[0].Phase; err != nil || got != want {
			t.Errorf("after %q: got %s and %v, want %s", last, got, err, want)
		}
	}
}
