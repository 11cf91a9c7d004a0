package daemon

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/caches"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// A report can come and go between two writes of the status.
func TestMetricsFollowAReportThatIsNeverWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		key := config.Key{Namespace: "datadog", Name: "agent"}
		ds := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name, ResourceVersion: "1"}}
		client := fake.NewClientset(ds)
		// The cache never runs, so the writer goes by what it has written.
		stopped, stop := context.WithCancel(t.Context())
		stop()
		cluster := caches.New(client)
		cluster.Use(stopped, []string{key.Namespace})
		cluster.Wait()
		s := &scope{Options: Options{Client: client}, key: key, cache: cluster.Namespace(key.Namespace), metrics: newMetrics(prometheus.NewRegistry())}
		writer := statusWriter{scope: s, object: &daemonSetObject{scope: s, live: ds, written: ds}}

		for _, updated := range []int{1, 1, 2, 1} {
			report := plan.Report{Phase: plan.PhaseRolling, Updated: updated, Message: fmt.Sprint(updated, " updated")}
			writer.write(t.Context(), &plan.Snapshot{Builtin: true}, report)
			if got := testutil.ToFloat64(s.metrics.nodes.WithLabelValues(key.String(), "updated")); got != float64(updated) {
				t.Errorf("the metric has %v updated nodes, and the report %d", got, updated)
			}
		}
	})
}
