package daemon

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// LastRestart is the time of the latest restart that a record knows of, or zero.
// Only a later one starts a release.
func LastRestart(record plan.Record) time.Time {
	return view.Latest(restartedAt(&record.Proven.Template), restartedAt(&record.Desired.Template), restartedAt(&record.Target().Template))
}

func restartedAt(template *corev1.PodTemplateSpec) time.Time {
	// What is no time is no restart.
	at, _ := time.Parse(time.RFC3339, template.Annotations[names.RestartedAt])
	return at
}

func withRestartOf(revision *plan.Revision, other *corev1.PodTemplateSpec) *plan.Revision {
	if !restartedAt(other).After(restartedAt(&revision.Template)) {
		return revision
	}
	template := revision.Template.DeepCopy()
	metav1.SetMetaDataAnnotation(&template.ObjectMeta, names.RestartedAt, other.Annotations[names.RestartedAt])
	return plan.NewRevision(template)
}
