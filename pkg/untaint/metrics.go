package untaint

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// No metric has a node's name in a label: events and `explain` name nodes.
type metrics struct {
	openings, timeouts, regatings *prometheus.CounterVec
	joinToOpen, readyToOpen       prometheus.Histogram
}

func newMetrics(registry prometheus.Registerer) *metrics {
	with := promauto.With(registry)
	m := &metrics{
		openings: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_gate_openings_total", Help: "Gates removed, by cause.",
		}, []string{"cause"}),
		timeouts: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_gate_timeouts_total", Help: "Nodes that timed out, by the reason that they had then.",
		}, []string{"reason"}),
		regatings: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_gate_regatings_total", Help: "Open nodes that were gated again, by cause.",
		}, []string{"cause"}),
		joinToOpen: with.NewHistogram(prometheus.HistogramOpts{
			Name: "dsreadiness_gate_join_to_open_seconds", Help: "Time from a node being gated to its opening.",
			Buckets: []float64{1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 1200},
		}),
		readyToOpen: with.NewHistogram(prometheus.HistogramOpts{
			Name: "dsreadiness_gate_ready_to_open_seconds", Help: "Time from seeing a node's last condition hold to its opening.",
			Buckets: prometheus.ExponentialBuckets(0.004, 2, 14),
		}),
	}
	// A counter that first appears at 1 shows no increase.
	for _, cause := range []Cause{CauseReady, CauseTimeout, CauseBypass, CauseRegateOff} {
		m.openings.WithLabelValues(string(cause))
	}
	m.regatings.WithLabelValues(string(view.AfterReboot))
	m.regatings.WithLabelValues(string(view.AfterUnready))
	for _, reason := range Reasons() {
		m.timeouts.WithLabelValues(string(reason))
	}
	return m
}

// census counts nodes when it is scraped.
type census struct{ *Controller }

var (
	byReasonDesc = prometheus.NewDesc("dsreadiness_gated_nodes", "Gated nodes, by the first check that they fail.", []string{"reason"}, nil)
	byPhaseDesc  = prometheus.NewDesc("dsreadiness_gated_nodes_by_phase", "Gated nodes, by phase.", []string{"phase"}, nil)
	oldestDesc   = prometheus.NewDesc("dsreadiness_gated_oldest_seconds", "How long the longest-gated node has been gated; 0 if none is.", nil, nil)
	regatedDesc  = prometheus.NewDesc("dsreadiness_regated_nodes", "Nodes that have a gate which the controller put back.", nil, nil)
	outagesDesc  = prometheus.NewDesc("dsreadiness_unready_open_nodes",
		"Open nodes whose required pod has been down for long, by the reason for which they are not gated again.", []string{"spared"}, nil)
	strandedDesc   = prometheus.NewDesc("dsreadiness_stranded_nodes", "Nodes that have the gate's former taint key, which nothing removes.", nil, nil)
	unreadableDesc = prometheus.NewDesc("dsreadiness_gate_unreadable_daemonsets", "DaemonSets that the gate waits for, and has no permission to read.", nil, nil)
	bypassDesc     = prometheus.NewDesc("dsreadiness_gate_bypass_seconds", "How long `gate bypass` still lasts; 0 if there is none.", nil, nil)
)

func (census) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{byReasonDesc, byPhaseDesc, oldestDesc, regatedDesc, outagesDesc, strandedDesc, unreadableDesc, bypassDesc} {
		descs <- desc
	}
}

func (c census) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	report := c.report()
	byReason, byPhase, bySpared := map[Reason]float64{}, map[Phase]float64{}, map[Spared]float64{}
	var oldest time.Duration
	for _, d := range report.Gated {
		byReason[d.Reason]++
		byPhase[d.Phase]++
		oldest = max(oldest, time.Since(d.Since))
	}
	for _, outage := range report.Outages {
		bySpared[outage.Spared]++
	}
	for _, reason := range Reasons() {
		gauge(byReasonDesc, byReason[reason], string(reason))
	}
	for _, phase := range []Phase{Blocked, WaitingForPods, CreationFailing, Starting, CrashLooping, TimedOut, Opening} {
		gauge(byPhaseDesc, byPhase[phase], string(phase))
	}
	for spared := range sparedMeanings {
		gauge(outagesDesc, bySpared[spared], string(spared))
	}
	regated, stranded := c.countTainted()
	gauge(oldestDesc, oldest.Seconds())
	gauge(regatedDesc, regated)
	gauge(strandedDesc, stranded)
	gauge(unreadableDesc, float64(len(report.Unreadable)))
	gauge(bypassDesc, max(0, time.Until(c.scope.State.BypassEnd()).Seconds()))
}

func (c census) countTainted() (regated, stranded float64) {
	accepted := c.scope.State.Get().Accepted
	if accepted == nil || !c.running.Load() {
		return 0, 0
	}
	for _, node := range c.scope.Caches.Nodes.List() {
		if node.Marks.Regated != "" && accepted.Gate.Closes(&node.Node) {
			regated++
		}
		if accepted.FormerGate(&node.Node) != "" {
			stranded++
		}
	}
	return regated, stranded
}
