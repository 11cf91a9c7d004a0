package cli

// This file shows canaries and steps: where they stand for `status`, and what they would be for `plan`.

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// staged is where a rollout stands in its steps, checks and windows.
type staged struct {
	Step        *plan.StepReport  `json:"step,omitempty"`
	Checks      []plan.CheckState `json:"checks,omitempty"`
	WaitingFor  plan.Wait         `json:"waitingFor,omitempty"`
	WindowOpens time.Time         `json:"windowOpens,omitzero"`
}

// waitingFor is the controller's word, since only the controller knows when it last asked the checks.
func waitingFor(live *appsv1.DaemonSet) plan.Wait {
	if c := daemon.Condition(live, daemon.RolloutWaiting); c.Reason != "" {
		return plan.Wait(c.Reason)
	}
	idle := []plan.Phase{"", plan.PhaseComplete, plan.PhaseRolledBack, plan.PhasePaused, plan.PhaseFailed, plan.PhaseWaiting}
	if slices.Contains(idle, plan.Phase(daemon.Condition(live, daemon.RolledOut).Reason)) {
		return plan.WaitsForNothing
	}
	return plan.WaitsForPods
}

func timeLeft(until time.Time) string { return duration.HumanDuration(max(0, time.Until(until))) }

func (s staged) write(p *page) {
	if step := s.Step; step != nil && len(step.Nodes) > 0 {
		p.line("    %s: %s", stepTitle(step.Name), someOf(step.Nodes))
		if time.Now().Before(step.SoakEnds) {
			p.line("    soak: %s left", timeLeft(step.SoakEnds))
		}
	}
	for _, check := range s.Checks {
		text := fmt.Sprintf("%s for %s", p.in(checkColour(check.Result), string(check.Result)), age(check.Since))
		p.line("    check %s: %s", check.Name, strings.TrimSuffix(text+": "+view.Line(check.Message), ": "))
	}
	if s.WaitingFor == plan.WaitsForWindow {
		p.line("    window: opens in %s", timeLeft(s.WindowOpens))
	}
}

func stepTitle(name plan.StepName) string {
	if name == plan.CanaryStep {
		return string(name)
	}
	return "step " + string(name)
}

func checkColour(result plan.Result) colour {
	return map[plan.Result]colour{plan.Pass: green, plan.Fail: red, plan.NoAnswer: yellow}[result]
}

// schedule is how a release would pass through today's nodes.
type schedule struct {
	Steps    []scheduledStep `json:"steps"`
	Shortest metav1.Duration `json:"shortest"`
	// EarliestEnd is set if closed windows would put off a release that starts now.
	EarliestEnd time.Time `json:"earliestEnd,omitzero"`
}

type scheduledStep struct {
	Name     plan.StepName   `json:"name"`
	About    string          `json:"about"`
	Nodes    int             `json:"nodes"`
	Total    int             `json:"total"`
	Soak     metav1.Duration `json:"soak"`
	Approve  bool            `json:"approve,omitempty"`
	Shortest metav1.Duration `json:"shortest"`
}

func scheduleOf(forecast plan.Forecast, now time.Time) *schedule {
	s := &schedule{Steps: []scheduledStep{}, Shortest: metav1.Duration{Duration: forecast.Shortest}}
	if forecast.Earliest.After(now.Add(forecast.Shortest)) {
		s.EarliestEnd = forecast.Earliest.UTC().Truncate(time.Second)
	}
	for _, step := range forecast.Steps {
		s.Steps = append(s.Steps, scheduledStep{
			Name: step.Name, About: step.About, Nodes: step.Nodes, Total: step.Total, Approve: step.Approve,
			Soak: metav1.Duration{Duration: step.Soak}, Shortest: metav1.Duration{Duration: step.Shortest},
		})
	}
	return s
}

func (s *schedule) write(p *page) {
	rows := [][]string{{"  STEP", "NODES", "TOTAL", "SOAK", "APPROVAL", "AT LEAST", "WHICH"}}
	for _, step := range s.Steps {
		approval := map[bool]string{true: "yes", false: "no"}[step.Approve]
		rows = append(rows, []string{
			"  " + string(step.Name), strconv.Itoa(step.Nodes), strconv.Itoa(step.Total), step.Soak.Duration.String(), approval, step.Shortest.Duration.String(), step.About,
		})
	}
	p.table(rows)
	p.line("  A release takes at least %s, plus the time that pods need to start and people to approve.", s.Shortest.Duration)
	if !s.EarliestEnd.IsZero() {
		p.line("  Because of the windows, one that starts now cannot end before %s.", s.EarliestEnd.Format(time.RFC3339))
	}
}

// stagingWarnings finds what today's nodes make of settings that are valid.
func stagingWarnings(entry config.DaemonSet, forecast plan.Forecast, nodes []*view.Node) []string {
	var warnings []string
	warn := func(format string, args ...any) {
		warnings = append(warnings, entry.Key().String()+": "+fmt.Sprintf(format, args...))
	}
	for _, step := range forecast.Steps {
		switch {
		case step.Selected == 0:
			warn("no node can take its %s, so a release would wait there; check the selector", stepTitle(step.Name))
		case step.Nodes == 0:
			warn("%s would update no node, as the canary and earlier steps cover it", stepTitle(step.Name))
		}
	}
	staging := entry.Rollout.Staged()
	unused := func(key string) bool {
		return !slices.ContainsFunc(nodes, func(n *view.Node) bool { return labels.Set(n.Labels).Has(key) })
	}
	for _, requirement := range staging.CanarySelector.Requirements() {
		if unused(requirement.Key()) {
			warn("no node has the label %s of canarySelector; check the spelling", requirement.Key())
		}
	}
	for _, key := range staging.CanaryPer {
		if key != corev1.LabelArchStable && unused(key) {
			warn("no node has the label %s of canaryPer; check the spelling", key)
		}
	}
	if len(forecast.NoCanary) > 0 && len(staging.CanaryPer) > 0 {
		warn("canarySelector leaves no canary for the nodes with %s as their %s", strings.Join(forecast.NoCanary, " or "), strings.Join(staging.CanaryPer, ","))
	}
	for i, step := range staging.Steps {
		if step.By != "" && unused(step.By) {
			warn("no node has the label %s, so step %d takes its nodes all in one; check the spelling", step.By, i+1)
		}
	}
	return warnings
}
