package untaint

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// No metric has a node's name in a label: events and `explain` name nodes.
type metrics struct {
	openings, timeouts      *prometheus.CounterVec
	joinToOpen, readyToOpen prometheus.Histogram
}

func newMetrics(registry prometheus.Registerer, gated func() []Decision) *metrics {
	with := promauto.With(registry)
	m := &metrics{
		openings: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_gate_openings_total", Help: "Gates removed, by cause.",
		}, []string{"cause"}),
		timeouts: with.NewCounterVec(prometheus.CounterOpts{
			Name: "dsreadiness_gate_timeouts_total", Help: "Nodes that timed out, by the reason that they had then.",
		}, []string{"reason"}),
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
	m.openings.WithLabelValues(string(CauseReady))
	m.openings.WithLabelValues(string(CauseTimeout))
	for _, reason := range Reasons() {
		m.timeouts.WithLabelValues(string(reason))
	}
	registry.MustRegister(census(gated))
	return m
}

// census counts the gated nodes when it is scraped.
type census func() []Decision

var (
	byReasonDesc = prometheus.NewDesc("dsreadiness_gated_nodes", "Gated nodes, by the first check that they fail.", []string{"reason"}, nil)
	byPhaseDesc  = prometheus.NewDesc("dsreadiness_gated_nodes_by_phase", "Gated nodes, by phase.", []string{"phase"}, nil)
	oldestDesc   = prometheus.NewDesc("dsreadiness_gated_oldest_seconds", "How long the longest-gated node has been gated; 0 if none is.", nil, nil)
)

func (c census) Describe(descs chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, descs) }

func (c census) Collect(out chan<- prometheus.Metric) {
	byReason, byPhase := map[Reason]float64{}, map[Phase]float64{}
	var oldest time.Duration
	for _, d := range c() {
		byReason[d.Reason]++
		byPhase[d.Phase]++
		oldest = max(oldest, time.Since(d.Since))
	}
	for _, reason := range Reasons() {
		out <- prometheus.MustNewConstMetric(byReasonDesc, prometheus.GaugeValue, byReason[reason], string(reason))
	}
	for _, phase := range []Phase{Blocked, WaitingForPods, CreationFailing, Starting, CrashLooping, TimedOut, Opening} {
		out <- prometheus.MustNewConstMetric(byPhaseDesc, prometheus.GaugeValue, byPhase[phase], string(phase))
	}
	out <- prometheus.MustNewConstMetric(oldestDesc, prometheus.GaugeValue, oldest.Seconds())
}
