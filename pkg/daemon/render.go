package daemon

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// Source identifies a manifest's template as it was written.
func Source(manifest *appsv1.DaemonSet) string {
	sum := sha256.Sum256(patch.JSON(manifest.Spec.Template))
	return hex.EncodeToString(sum[:12])
}

// Render returns a manifest's template as the apiserver would store it, by a
// dry run that also tries the manifest's own strategy. Live may be nil.
func Render(ctx context.Context, client kubernetes.Interface, manifest, live *appsv1.DaemonSet) (*plan.Revision, error) {
	daemonSets, dryRun := client.AppsV1().DaemonSets(manifest.Namespace), []string{metav1.DryRunAll}
	trial := manifest.DeepCopy()
	// Admission policies know our DaemonSets by this label.
	metav1.SetMetaDataLabel(&trial.ObjectMeta, names.Managed, "true")
	var err error
	if live == nil {
		trial, err = daemonSets.Create(ctx, trial, metav1.CreateOptions{DryRun: dryRun})
	} else {
		operations := patch.Operations{
			patch.Set("/metadata/labels", merged(live.Labels, trial.Labels)),
			patch.Set("/metadata/annotations", merged(live.Annotations, trial.Annotations)),
			patch.Set("/spec", trial.Spec),
		}
		trial, err = daemonSets.Patch(ctx, manifest.Name, types.JSONPatchType, patch.JSON(operations), metav1.PatchOptions{DryRun: dryRun})
	}
	if err != nil {
		return nil, err
	}
	return plan.NewRevision(&trial.Spec.Template), nil
}

// Propose makes a rendered manifest the desired revision. A restart that the
// manifest does not know of is carried over, or its pods would restart again.
func Propose(record plan.Record, rendered *plan.Revision, now time.Time) plan.Record {
	return record.Propose(withRestartOf(rendered, &record.Target().Template), now)
}

// AwaitsRollback reports whether an entry has a new template that waits while a rollback makes progress. It does under
// steps or windows. As a candidate it would end the rollback, and nodes would keep the rejected revision until their turn.
func AwaitsRollback(record plan.Record, entry config.DaemonSet) bool {
	return entry.Rollout.Staged().Paced() && record.InRollback() && record.Source != Source(entry.Manifest)
}

// Adoption is the record that a live DaemonSet starts with.
func Adoption(live *appsv1.DaemonSet, now time.Time) plan.Record {
	return plan.NewRecord(storedRevision(live), now)
}

// Admit asks the cluster whether it would take an input. The error is a
// [config.Problems] if it would not, and any other if that is not known.
//
// A namespace that is missing, or closed to us, is no fault of the input's: its
// DaemonSets are reported as blocked later, and the others go ahead.
func Admit(ctx context.Context, client kubernetes.Interface, in *config.Input, configMap config.Key) error {
	var problems config.Problems
	for _, entry := range in.DaemonSets {
		live, err := client.AppsV1().DaemonSets(entry.Manifest.Namespace).Get(ctx, entry.Manifest.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			live, err = nil, nil
		}
		if err == nil && live != nil {
			err = checkOwnable(live, entry.Manifest, configMap)
		}
		if err == nil {
			_, err = Render(ctx, client, entry.Manifest, live)
		}
		problem, isProblem := errors.AsType[config.Problem](err)
		switch {
		case err == nil || apierrors.IsNotFound(err) || unauthorized(err):
			continue
		case !isProblem && !refuses(err):
			return fmt.Errorf("checking DaemonSet %s: %w", entry.Key(), err)
		case !isProblem:
			problem = config.Problem{Cause: "the apiserver refuses it: " + view.Line(err.Error()), Mend: "correct the manifest"}
		}
		problem.Key = entry.Source
		problems = append(problems, problem)
	}
	if len(problems) > 0 {
		return problems
	}
	return nil
}

// checkOwnable returns a [config.Problem] if a live DaemonSet cannot become the manifest's.
func checkOwnable(live, manifest *appsv1.DaemonSet, configMap config.Key) error {
	key := config.Key{Namespace: live.Namespace, Name: live.Name}
	owner, controller := live.Annotations[names.Owner], metav1.GetControllerOfNoCopy(live)
	switch {
	case owner != "" && owner != configMap.String():
		return config.Problem{Cause: fmt.Sprintf("DaemonSet %s belongs to ConfigMap %s", key, owner), Mend: "release it there first"}
	case controller != nil:
		return config.Problem{
			Cause: fmt.Sprintf("DaemonSet %s is controlled by %s %s, which would undo our changes", key, controller.Kind, controller.Name),
			Mend:  "delete that object with --cascade=orphan first",
		}
	case !equality.Semantic.DeepEqual(live.Spec.Selector, manifest.Spec.Selector):
		return config.Problem{
			Field: "spec.selector",
			Cause: fmt.Sprintf("DaemonSet %s has the selector %s, and a selector cannot be changed", key, metav1.FormatLabelSelector(live.Spec.Selector)),
			Mend:  "restore it, or give the DaemonSet a new name",
		}
	}
	return nil
}

// refuses reports whether the apiserver has said no to the content of a request.
func refuses(err error) bool {
	return apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsForbidden(err) || apierrors.IsRequestEntityTooLargeError(err)
}

// unauthorized tells the authorizer's 403 from admission's, which only its wording does.
func unauthorized(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), `" cannot `) && strings.Contains(err.Error(), " in API group ")
}
