package cli

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

func TestANodeThatIsDeletedMeanwhileNeedsNoOpening(t *testing.T) {
	gate := config.DefaultGate()
	client := fake.NewClientset(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}, Spec: corev1.NodeSpec{Taints: []corev1.Taint{gate.Taint}}})
	client.PrependReactor("patch", "nodes", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if err := client.Tracker().Delete(action.GetResource(), "", "node-1"); err != nil {
			t.Error(err)
		}
		return false, nil, nil
	})
	if removed, err := (&session{client: client}).forceOpen(t.Context(), gate, "node-1"); removed || err != nil {
		t.Errorf("removed the gate: %t, with the error %v; want neither", removed, err)
	}
}

func TestAWaitOutlastsFailedReads(t *testing.T) {
	errAway := errors.New("the apiserver is away")
	for name, c := range map[string]struct {
		awayFor time.Duration
		answers bool
		want    error
	}{
		"the answer comes":           {awayFor: 10 * time.Second, answers: true},
		"no answer comes":            {awayFor: 10 * time.Second, want: context.DeadlineExceeded},
		"the reads fail to the last": {awayFor: time.Hour, answers: true, want: errAway},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				began := time.Now()
				err := pollUntil(t.Context(), answerTimeout, func(context.Context) (bool, error) {
					if time.Since(began) < c.awayFor {
						return true, errAway
					}
					return c.answers, nil
				})
				if !errors.Is(err, c.want) {
					t.Errorf("got %v, want %v", err, c.want)
				}
			})
		})
	}
}
