package daemon

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// stepMetrics are about canaries, steps, checks and windows.
type stepMetrics struct {
	stepNodes, soakEnd, waiting, check *prometheus.GaugeVec
	answers                            *prometheus.CounterVec
}

func newStepMetrics(with promauto.Factory) stepMetrics {
	return stepMetrics{
		stepNodes: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_rollout_step_nodes", Help: "Nodes that the canary or the current step wants, and those of them that are updated.",
		}, []string{daemonSetLabel, "step", "state"}),
		soakEnd: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_rollout_soak_end_timestamp_seconds", Help: "When the soak of the canary or the current step ends, once it has begun.",
		}, []string{daemonSetLabel}),
		waiting: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_rollout_waiting", Help: "1 for what a rollout is waiting for, and 0 for the rest.",
		}, []string{daemonSetLabel, "reason"}),
		check: with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "dsreadiness_rollout_check", Help: "1 for each check's last answer about the candidate, or about the one that was rejected.",
		}, []string{daemonSetLabel, "check", "result"}),
		answers: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_rollout_check_answers_total", Help: "Times that a check was asked, by result.",
		}, []string{daemonSetLabel, "check", "result"}),
	}
}

// setStep deletes only the series of the report before that have ended, so that no scrape misses one that goes on.
func (m stepMetrics) setStep(key config.Key, before, report plan.Report) {
	for _, wait := range plan.Waits() {
		m.waiting.WithLabelValues(key.String(), string(wait)).Set(truth(wait == report.WaitingFor))
	}
	for _, old := range before.Checks {
		if !slices.ContainsFunc(report.Checks, func(c plan.CheckState) bool { return c.Name == old.Name && c.Result == old.Result }) {
			m.check.DeleteLabelValues(key.String(), old.Name, string(old.Result))
		}
	}
	for _, check := range report.Checks {
		m.check.WithLabelValues(key.String(), check.Name, string(check.Result)).Set(1)
	}
	step := ptr.Deref(report.Step, plan.StepReport{})
	if before.Step != nil && before.Step.Name != step.Name {
		deleteSeries(key, m.stepNodes)
	}
	if report.Step != nil {
		m.stepNodes.WithLabelValues(key.String(), string(step.Name), "wanted").Set(float64(step.Wanted))
		m.stepNodes.WithLabelValues(key.String(), string(step.Name), "updated").Set(float64(step.Updated))
	}
	if step.SoakEnds.IsZero() {
		deleteSeries(key, m.soakEnd)
	} else {
		m.soakEnd.WithLabelValues(key.String()).Set(float64(step.SoakEnds.Unix()))
	}
}

func (m stepMetrics) countAnswer(key config.Key, answer plan.Answer) {
	m.answers.WithLabelValues(key.String(), answer.Check.Name, string(answer.Result)).Inc()
}
