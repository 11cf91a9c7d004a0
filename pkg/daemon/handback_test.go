package daemon

import (
	"errors"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// In a large cluster the built-in controller writes the status again and again.
func TestReleaseOutlastsABusyDaemonSet(t *testing.T) {
	key, configMap := config.Key{Namespace: "datadog", Name: "agent"}, config.Key{Namespace: "datadog", Name: "settings"}
	client := fake.NewClientset(&appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name, Annotations: map[string]string{
			names.Owner: configMap.String(), names.Strategy: `{"type":"RollingUpdate"}`,
		}},
		Spec: appsv1.DaemonSetSpec{
			Selector:       &metav1.LabelSelector{MatchLabels: map[string]string{"app": "agent"}},
			UpdateStrategy: appsv1.DaemonSetUpdateStrategy{Type: appsv1.OnDeleteDaemonSetStrategyType},
		},
	})
	conflicts := 6
	client.PrependReactor("patch", "daemonsets", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if action.GetSubresource() != "" || conflicts == 0 {
			return false, nil, nil
		}
		conflicts--
		return true, nil, apierrors.NewConflict(appsv1.Resource("daemonsets"), key.Name, errors.New("it has changed"))
	})
	released, err := Release(t.Context(), client, key, configMap)
	if err != nil || released.Strategy != appsv1.RollingUpdateDaemonSetStrategyType || conflicts > 0 {
		t.Errorf("with %d conflicts to go: %v, %v", conflicts, released, err)
	}
}
