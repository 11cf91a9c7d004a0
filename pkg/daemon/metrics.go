package daemon

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// The label is not called namespace, which Prometheus gives to the scraped pod's own.
const daemonSetLabel = "daemonset"

type metrics struct {
	phase, failed, nodes, kept, blocked *prometheus.GaugeVec
	verdicts, findings, jobs            *prometheus.CounterVec
	stepMetrics
}

func newMetrics(registry prometheus.Registerer) *metrics {
	with := promauto.With(registry)
	return &metrics{
		stepMetrics: newStepMetrics(with),
		phase: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_rollout_phase", Help: "1 for the phase that a DaemonSet's rollout is in, and 0 for the others.",
		}, []string{daemonSetLabel, "phase"}),
		failed: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_rollout_failed", Help: "1 while the ConfigMap's template stands rejected or halted, whatever the phase.",
		}, []string{daemonSetLabel}),
		nodes: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_rollout_nodes", Help: "Nodes by their state with regard to the revision being rolled out.",
		}, []string{daemonSetLabel, "state"}),
		kept: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_rollout_kept_nodes", Help: "Nodes that stay on an earlier revision because the new one failed or did not fit, by reason.",
		}, []string{daemonSetLabel, "reason"}),
		findings: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_rollout_findings_total", Help: "Failures that were confirmed, blamed on their node or left open, and nodes skipped by a person.",
		}, []string{daemonSetLabel, "finding"}),
		blocked: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_daemonset_blocked", Help: "1 while a DaemonSet cannot be managed, as for a missing permission.",
		}, []string{daemonSetLabel}),
		verdicts: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_rollout_verdicts_total", Help: "Rollouts started, promoted, completed, failed and rolled back.",
		}, []string{daemonSetLabel, "verdict"}),
		jobs: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_pod_jobs_total", Help: "Series of pod writes for one node, by purpose and result.",
		}, []string{daemonSetLabel, "purpose", "result"}),
	}
}

func truth(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

func (m *metrics) setReport(key config.Key, report plan.Report, failure *plan.Failure) {
	m.failed.WithLabelValues(key.String()).Set(truth(failure != nil))
	for _, phase := range plan.Phases() {
		m.phase.WithLabelValues(key.String(), string(phase)).Set(truth(phase == report.Phase))
	}
	for state, n := range map[string]int{
		"desired": report.Desired, "updated": report.Updated, "joining": report.Joining,
		"skipped": len(report.Skipped), "blocking": len(report.Blocking), "kept": len(report.Kept),
	} {
		m.nodes.WithLabelValues(key.String(), state).Set(float64(n))
	}
	kept := map[plan.Reason]float64{}
	for _, note := range report.Kept {
		kept[note.Reason]++
	}
	for _, reason := range plan.KeptReasons() {
		m.kept.WithLabelValues(key.String(), string(reason)).Set(kept[reason])
	}
	// A counter that first appears at 1 shows no increase.
	for _, verdict := range []plan.Verdict{plan.Started, plan.Promoted, plan.Completed, plan.Failed, plan.RolledBack} {
		m.verdicts.WithLabelValues(key.String(), string(verdict))
	}
	for _, kind := range []plan.FindingKind{plan.Confirmed, plan.BadNode, plan.Inconclusive, plan.Skipped} {
		m.findings.WithLabelValues(key.String(), string(kind))
	}
}

func (m *metrics) countFinding(key config.Key, kind plan.FindingKind) {
	m.findings.WithLabelValues(key.String(), string(kind)).Inc()
}

func (m *metrics) setBlocked(key config.Key, blocked bool) {
	m.blocked.WithLabelValues(key.String()).Set(truth(blocked))
}

func (m *metrics) countVerdict(key config.Key, verdict plan.Verdict) {
	m.verdicts.WithLabelValues(key.String(), string(verdict)).Inc()
}

func (m *metrics) countJob(key config.Key, job plan.Job, outcome plan.Outcome) {
	result := "done"
	switch {
	case outcome.Refusal != plan.NoSetback:
		result = "refused"
	case outcome.Failed:
		result = "failed"
	}
	m.jobs.WithLabelValues(key.String(), string(job.Purpose), result).Inc()
}

// forget drops the gauges of a DaemonSet that is no longer ours.
func (m *metrics) forget(key config.Key) {
	deleteSeries(key, m.phase, m.failed, m.nodes, m.kept, m.blocked, m.stepNodes, m.soakEnd, m.waiting, m.check)
}

func deleteSeries(key config.Key, gauges ...*prometheus.GaugeVec) {
	for _, gauge := range gauges {
		gauge.DeletePartialMatch(prometheus.Labels{daemonSetLabel: key.String()})
	}
}
