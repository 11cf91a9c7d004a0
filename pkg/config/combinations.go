package config

import (
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// checkCombinations refuses settings that are each valid and cannot work together.
func (s setting) checkCombinations(in *Input) {
	if in.Gate.Taint.Effect == corev1.TaintEffectNoExecute && in.Gate.Placement != PlacementBuiltin && len(in.DaemonSets) > 0 {
		s.child("gate.taint", nil).refuse(
			"the built-in controller deletes our pods from a node with a NoExecute taint that the stored template does not tolerate",
			"set gate.placement: builtin, or use the effect NoSchedule")
	}
	if in.Gate.Regate.On() && in.Gate.Taint.Effect == corev1.TaintEffectNoExecute {
		s.child("gate.regate", nil).refuse("gating a node again with a NoExecute taint would evict its workloads", "give gate.taint the effect NoSchedule, or remove regate")
	}
	if in.Gate.Regate.On() && in.Gate.OnTimeout == TimeoutRemove {
		s.child("gate.regate", nil).refuse("with onTimeout: remove, a node would be opened and gated again in turn", "set onTimeout: keep, or remove regate")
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
