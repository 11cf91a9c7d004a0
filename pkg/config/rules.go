package config

import (
	"errors"
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// Resolve finds the one DaemonSet that NAME or NAMESPACE/NAME means. Its error is a [Problem].
func (in *Input) Resolve(name string) (*DaemonSet, error) {
	var found *DaemonSet
	var all []string
	for i := range in.DaemonSets {
		ds := &in.DaemonSets[i]
		all = append(all, ds.Key().String())
		if name != ds.Manifest.Name && name != ds.Key().String() {
			continue
		}
		if found != nil {
			return nil, Problem{Cause: fmt.Sprintf("%q could be %s or %s", name, found.Key(), ds.Key()), Mend: "write NAMESPACE/NAME"}
		}
		found = ds
	}
	if found == nil {
		return nil, Problem{Cause: fmt.Sprintf("no DaemonSet %q is in the ConfigMap", name), Mend: "name one of " + strings.Join(all, ", ")}
	}
	return found, nil
}

func (s setting) resolve(in *Input, name string) *DaemonSet {
	ds, err := in.Resolve(name)
	if p, ok := errors.AsType[Problem](err); ok {
		s.refuse(p.Cause, p.Mend)
	}
	return ds
}

// checkCombinations refuses settings that are each valid and cannot work together.
func (s setting) checkCombinations(in *Input) {
	if in.Gate.Taint.Effect == corev1.TaintEffectNoExecute && in.Gate.Placement != PlacementBuiltin {
		s.child("gate.taint", nil).refuse(
			"the built-in controller deletes our pods from a node with a NoExecute taint that the stored template does not tolerate",
			"set gate.placement: builtin, or use the effect NoSchedule")
	}
	for _, ds := range in.DaemonSets {
		port, bound := scheduling.HostPort(&ds.Manifest.Spec.Template.Spec)
		if bound && Surges(ds.Manifest.Spec.UpdateStrategy) && ds.Rollout.SurgeFallback != FallbackReplace {
			s.r.refuse(Document{key: ds.Source}, "spec.updateStrategy.rollingUpdate.maxSurge",
				fmt.Sprintf("two pods of %s cannot share host port %d, so a surge would never start", ds.Key(), port),
				"roll by maxUnavailable, or set `surgeFallback: replace` under rollout in "+SettingsKey)
		}
	}
}

// Surges reports whether a strategy starts the new pod beside the old one.
func Surges(strategy appsv1.DaemonSetUpdateStrategy) bool {
	r := strategy.RollingUpdate
	return strategy.Type != appsv1.OnDeleteDaemonSetStrategyType && r != nil && r.MaxSurge != nil && !isZero(r.MaxSurge)
}

// CheckChange refuses input that silently drops a DaemonSet which the gate
// waits for: a truncated ConfigMap must not open nodes. Its error is a [Problems].
func CheckChange(last, next *Input) error {
	if last == nil || len(next.Gate.Require) > 0 {
		return nil
	}
	var problems Problems
	for _, ds := range last.DaemonSets {
		if _, stays := next.Find(ds.Key()); stays || !ds.Required {
			continue
		}
		var staying []string
		for _, ds := range next.DaemonSets {
			staying = append(staying, ds.Key().String())
		}
		problems = append(problems, Problem{
			Cause: fmt.Sprintf("DaemonSet %s is required by the gate, and has left the ConfigMap", ds.Key()),
			Mend:  fmt.Sprintf("put it back, or set gate.require: [%s] in %s to release it", strings.Join(staying, ", "), SettingsKey),
		})
	}
	if len(problems) > 0 {
		return problems
	}
	return nil
}
