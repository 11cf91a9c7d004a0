package cli

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

type overview struct {
	Rollouts []rolloutLine `json:"rollouts"`
	Nodes    int           `json:"nodes"`
	Gated    []gatedNode   `json:"gated"`
	// Unready lists the open nodes whose required pod has been down for long.
	Unready     []untaint.Outage `json:"unready,omitempty"`
	BypassUntil time.Time        `json:"bypassUntil,omitzero"`
	Warnings    []string         `json:"warnings,omitempty"`
}

type rolloutLine struct {
	DaemonSet config.Key      `json:"daemonSet"`
	Phase     plan.Phase      `json:"phase"`
	Revision  plan.RevisionID `json:"revision,omitempty"`
	Updated   int             `json:"updated"`
	Desired   int             `json:"desired"`
	Message   string          `json:"message,omitempty"`
	Skipped   string          `json:"skipped,omitempty"`
	// Kept lists the nodes that the cluster shows to stay on an earlier revision.
	Kept []plan.Note `json:"kept,omitempty"`
	// WatchedUntil is the earliest end of the watch, while a complete release is still judged.
	WatchedUntil time.Time `json:"watchedUntil,omitzero"`
	staged

	paused bool
}

// Phases of a DaemonSet that the planner does not have.
const (
	phasePending  plan.Phase = "Pending"
	phaseBlocked  plan.Phase = "Blocked"
	phaseReleased plan.Phase = "Released"
	// phaseUnknown is for a DaemonSet that the user may not read.
	phaseUnknown plan.Phase = "Unknown"
)

func statusCommand(s *session) *cobra.Command {
	var watch bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the rollouts and the gated nodes",
		Args:  cobra.NoArgs,
		RunE: s.connected(func(ctx context.Context, _ []string) error {
			if watch {
				return s.watch(ctx)
			}
			o, err := s.overview(ctx)
			if err != nil {
				return err
			}
			return s.print(o)
		}),
	}
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "Show it again whenever it changes.")
	return cmd
}

func (s *session) watch(ctx context.Context) error {
	var separator string
	switch {
	case s.format == asYAML:
		separator = "---\n"
	case s.format == asText && terminal(s.Out):
		separator = "\x1b[H\x1b[2J"
	case s.format == asText:
		separator = "\n"
	}
	var last []byte
	for {
		began := time.Now()
		o, err := s.overview(ctx)
		var text []byte
		if err == nil {
			text, err = s.render(o)
		}
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil && last == nil:
			return err
		case err != nil:
			s.remark("%v; trying again", err)
		case !bytes.Equal(text, last):
			if _, err := fmt.Fprintf(s.Out, "%s%s", separator, text); err != nil {
				return err
			}
			last = text
		}
		// A large cluster is read less often.
		backoff.Sleep(ctx, max(time.Second, 4*time.Since(began)))
	}
}

func (s *session) overview(ctx context.Context) (overview, error) {
	inst, err := s.loadAccepted(ctx)
	if err != nil {
		return overview{}, err
	}
	nodes, err := view.ListNodes(ctx, s.client, metav1.ListOptions{})
	if err != nil {
		return overview{}, err
	}
	leader := s.leadership(ctx)
	o := overview{Rollouts: []rolloutLine{}, Nodes: len(nodes), Unready: inst.outages(leader, nodes), Warnings: append(s.health(inst, leader), inst.gateWarnings(nodes)...)}
	if time.Now().Before(inst.bypassEnd) {
		o.BypassUntil = inst.bypassEnd
	}
	for _, entry := range inst.Accepted.DaemonSets {
		line, err := s.rolloutLine(ctx, inst, entry, nodes)
		if apierrors.IsForbidden(err) {
			line, err = rolloutLine{DaemonSet: entry.Key(), Phase: phaseUnknown, Message: view.Line(err.Error())}, nil
		}
		if err != nil {
			return o, err
		}
		o.Rollouts = append(o.Rollouts, line)
	}
	o.Gated, err = s.judge(ctx, inst, leader, nodes)
	return o, err
}

// health says what keeps the ConfigMap from being in force.
func (s *session) health(inst installation, leader leadership) []string {
	var warnings []string
	switch {
	case inst.configMap == nil:
		warnings = append(warnings, fmt.Sprintf("ConfigMap %s does not exist; its last good content goes on", s.key))
	case inst.refused():
		warnings = append(warnings, "the ConfigMap is refused, and its last good content goes on:\n"+inst.Refusal.Message)
	case !inst.current():
		warnings = append(warnings, "the controller has not read the ConfigMap's latest content")
	}
	switch leader {
	case mayLead:
	case leaseForbidden:
		warnings = append(warnings, "you may not read the Lease, so this cannot tell whether a controller runs, and shows what the last one reported")
	case noLeader:
		warnings = append(warnings, "no controller holds the Lease, so no gate opens and no rollout moves")
	}
	return warnings
}

// leadership is what the Lease says about the controller.
type leadership int

const (
	// mayLead also stands for no Lease at all: leader election may be off.
	mayLead leadership = iota
	noLeader
	leaseForbidden
)

func (s *session) leadership(ctx context.Context) leadership {
	switch lease, err := s.client.CoordinationV1().Leases(s.key.Namespace).Get(ctx, s.key.Name, metav1.GetOptions{}); {
	case apierrors.IsForbidden(err):
		return leaseForbidden
	case err == nil && (ptr.Deref(lease.Spec.HolderIdentity, "") == "" || lease.Spec.RenewTime == nil || time.Since(lease.Spec.RenewTime.Time) > time.Minute):
		return noLeader
	default:
		return mayLead
	}
}

func (s *session) rolloutLine(ctx context.Context, inst installation, entry config.DaemonSet, nodes []*view.Node) (rolloutLine, error) {
	line := rolloutLine{DaemonSet: entry.Key(), Phase: phasePending}
	if blocked := inst.Blocked[entry.Key()]; blocked != "" {
		line.Phase, line.Message = phaseBlocked, blocked
		return line, nil
	}
	ds, err := s.observe(ctx, entry)
	record, recorded := inst.Records[entry.Key()]
	switch {
	case err != nil || !recorded || ds.live == nil:
		return line, err
	case record.Released != "" || released(ds.live):
		line.Phase, line.Message = phaseReleased, "left to the built-in controller"
		return line, nil
	}
	report, err := s.report(ctx, inst.Input(), ds, record, nodes)
	line.Revision, line.Updated, line.Desired, line.Kept = report.Revision, report.Updated, report.Desired, report.Kept
	line.paused = record.Paused
	line.staged = staged{Step: report.Step, Checks: report.Checks, WaitingFor: waitingFor(ds.live), WindowOpens: report.WindowOpens}
	if line.Step != nil {
		line.Step.SoakEnds = record.Steps.SoakEnds
	}
	if record.Previous != nil && !record.CompletedAt.IsZero() {
		line.WatchedUntil = record.CompletedAt.Add(ds.Rollout.Watch.Duration).Truncate(time.Second)
	}
	// The words are the controller's, which also knows what it has tried.
	if c := daemon.Condition(ds.live, daemon.RolledOut); c.Reason != "" {
		line.Phase, line.Message = plan.Phase(c.Reason), view.Line(c.Message)
	}
	if c := daemon.Condition(ds.live, daemon.NodesSkipped); c.Status == corev1.ConditionTrue {
		line.Skipped = view.Line(c.Message)
	}
	return line, err
}

func (o overview) write(p *page) {
	p.warnings(o.Warnings)
	if len(o.Rollouts) > 0 {
		o.writeRollouts(p)
	}
	p.line("Gated: %d of %s", len(o.Gated), counted(o.Nodes, "node"))
	writeNodes(p, []string{"NODE", "AGE", p.in(plain, "PHASE"), "REASON", "MESSAGE"}, o.Gated, func(g gatedNode) []string {
		return []string{g.Node, age(g.Since), p.in(gateColour(g.Phase), string(g.Phase)), string(g.Reason), g.Message}
	})
	if len(o.Unready) > 0 {
		p.line("\nOpen, with a required pod down: %s", counted(len(o.Unready), "node"))
	}
	writeNodes(p, []string{"NODE", "FOR", "SPARED", "REASON", "MESSAGE"}, o.Unready, func(u untaint.Outage) []string {
		return []string{u.Node, age(u.Since), string(u.Spared), string(u.Reason), u.Message}
	})
}

func (o overview) writeRollouts(p *page) {
	rows := [][]string{{"DAEMONSET", p.in(plain, "PHASE"), "REVISION", "PROGRESS"}}
	for _, r := range o.Rollouts {
		rows = append(rows, []string{r.DaemonSet.String(), p.in(rolloutColour(r.Phase), string(r.Phase)), string(r.Revision), bar(r.Updated, r.Desired)})
	}
	p.table(rows)
	for _, r := range o.Rollouts {
		if (r.Phase != plan.PhaseComplete || r.Updated < r.Desired || r.paused) && r.Message != "" {
			p.line("  %s: %s", r.DaemonSet.Name, r.Message)
		}
		r.write(p)
		if r.Skipped != "" {
			p.line("  %s: skipped %s", r.DaemonSet.Name, r.Skipped)
		}
	}
	p.line("")
}

// writeNodes prints a table of the first nodes, or nothing if there are none.
func writeNodes[T any](p *page, header []string, nodes []T, row func(T) []string) {
	const shown = 20
	if len(nodes) == 0 {
		return
	}
	rows := [][]string{header}
	for _, node := range nodes[:min(len(nodes), shown)] {
		rows = append(rows, row(node))
	}
	p.table(rows)
	if len(nodes) > shown {
		p.line("and %d more, which -o yaml lists", len(nodes)-shown)
	}
}

func bar(done, of int) string {
	const width = 20
	filled := width * min(done, of) / max(of, 1)
	return fmt.Sprintf("[%s%s] %d/%d", strings.Repeat("#", filled), strings.Repeat("-", width-filled), done, of)
}

func age(since time.Time) string { return duration.HumanDuration(max(0, time.Since(since))) }

func rolloutColour(phase plan.Phase) colour {
	switch phase {
	case plan.PhaseComplete:
		return green
	case plan.PhaseStalled, plan.PhaseFailed, plan.PhaseRollingBack, plan.PhaseRolledBack, phaseBlocked:
		return red
	default:
		return yellow
	}
}

func gateColour(phase untaint.Phase) colour {
	switch phase {
	case untaint.Opening:
		return green
	case untaint.WaitingForPods, untaint.Starting:
		return yellow
	default:
		return red
	}
}
