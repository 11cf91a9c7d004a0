package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pmezard/go-difflib/difflib"
	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

type action string

const (
	actionCreate    action = "create"
	actionAdopt     action = "adopt"
	actionUpdate    action = "update"
	actionRelease   action = "release"
	actionUnchanged action = "unchanged"
)

type preview struct {
	DaemonSets []change `json:"daemonSets"`
	Warnings   []string `json:"warnings,omitempty"`
}

type change struct {
	DaemonSet config.Key `json:"daemonSet"`
	Action    action     `json:"action"`
	// Diff is from the stored template to the new one.
	Diff     string      `json:"diff,omitempty"`
	Restarts int         `json:"restarts"`
	Skipped  []plan.Note `json:"skipped,omitempty"`
	Dropped  []plan.Note `json:"dropped,omitempty"`
	// Waits says why the rollout would not start by itself.
	Waits string `json:"waits,omitempty"`
	// Schedule is set for a DaemonSet with staging settings, and for a release with more than one canary.
	Schedule *schedule `json:"schedule,omitempty"`

	warnings []string
}

func (v preview) write(p *page) {
	if len(v.DaemonSets) == 0 {
		p.line("The gate alone: no DaemonSet would change.")
	}
	for _, c := range v.DaemonSets {
		p.line("%s: %s, %s would restart", c.DaemonSet, c.Action, counted(c.Restarts, "pod"))
		for line := range strings.Lines(c.Diff) {
			p.line("    %s", p.in(cmp.Or(map[byte]colour{'+': green, '-': red}[line[0]], plain), strings.TrimSuffix(line, "\n")))
		}
		if len(c.Skipped) > 0 {
			p.line("  Skipped: %s", plan.Summarize(c.Skipped))
		}
		if len(c.Dropped) > 0 {
			p.line("  Dropped: %s", plan.Summarize(c.Dropped))
		}
		if c.Schedule != nil {
			c.Schedule.write(p)
		}
		if c.Waits != "" {
			p.line("  %s", p.in(yellow, c.Waits))
		}
	}
	p.warnings(v.Warnings)
}

func planCommand(s *session) *cobra.Command {
	var paths []string
	cmd := &cobra.Command{
		Use:   "plan -f FILE",
		Short: "Show what new input would do to the cluster, changing nothing",
		Long: `Shows each template's diff, the pods that would restart, the nodes that would be
skipped or dropped, and the steps of a staged rollout. Give the whole ConfigMap,
or only the manifests or the config.yaml that change: the rest is then taken as
the cluster has it.`,
		Example: "  ds-readiness-controller plan -n datadog -f agent.yaml",
		Args:    cobra.NoArgs,
		RunE:    s.connected(func(ctx context.Context, _ []string) error { return s.plan(ctx, paths) }),
	}
	fileFlag(cmd, &paths)
	return cmd
}

func (s *session) plan(ctx context.Context, paths []string) error {
	nodes, err := view.ListNodes(ctx, s.client, metav1.ListOptions{})
	if err != nil {
		return err
	}
	inst, in, err := s.proposed(ctx, paths, nodes)
	if err != nil {
		return err
	}
	v := preview{DaemonSets: []change{}, Warnings: slices.Concat(warningsOf(in), coverage(in, nodes), s.foreignWarnings(ctx, in), inst.unreadableWarnings(in))}
	for _, entry := range in.DaemonSets {
		c, err := s.change(ctx, inst, in, entry, nodes)
		if err != nil {
			return fmt.Errorf("DaemonSet %s: %w", entry.Key(), err)
		}
		v.DaemonSets, v.Warnings = append(v.DaemonSets, c), append(v.Warnings, c.warnings...)
	}
	for _, key := range inst.Keys() {
		if _, stays := in.Find(key); !stays {
			v.DaemonSets = append(v.DaemonSets, change{DaemonSet: key, Action: actionRelease})
		}
	}
	return s.print(v)
}

// proposed reads the files, and judges them as the controller would.
func (s *session) proposed(ctx context.Context, paths []string, nodes []*view.Node) (inst installation, in *config.Input, err error) {
	files, err := s.readFiles(paths)
	if err != nil {
		return inst, nil, err
	}
	cm, whole, err := s.asConfigMap(files)
	if err != nil {
		return inst, nil, err
	}
	s.key = config.Key{Namespace: cm.Namespace, Name: cmp.Or(cm.Name, s.key.Name)}
	if inst, err = s.load(ctx); err != nil {
		return inst, nil, err
	}
	if !whole {
		inst.complete(cm, files)
	}
	if in, err = config.Parse(cm); err == nil {
		err = config.CheckChange(inst.Unreleased(), in)
	}
	if err == nil {
		err = config.CheckTaint(inst.Input(), in, view.Plain(nodes))
	}
	if err == nil {
		err = daemon.Admit(ctx, s.client, in, s.key)
	}
	if _, refused := errors.AsType[config.Problems](err); refused {
		err = fmt.Errorf("the controller would refuse this input:\n%w", err)
	}
	return inst, in, err
}

// complete adds the settings and DaemonSets that the files do not mention.
func (i installation) complete(cm *corev1.ConfigMap, files []file) {
	if i.configMap != nil && !slices.ContainsFunc(files, file.settings) {
		cm.BinaryData[config.SettingsKey] = slices.Concat([]byte(i.configMap.Data[config.SettingsKey]), i.configMap.BinaryData[config.SettingsKey])
	}
	if i.Accepted == nil {
		return
	}
	var given []config.Key
	for _, f := range files {
		objects, _ := f.objects() // they have been read once
		for _, o := range objects {
			if o.Kind() == "DaemonSet" {
				given = append(given, config.Key{Namespace: cmp.Or(o.Namespace, cm.Namespace), Name: o.Name})
			}
		}
	}
	for _, entry := range i.Accepted.DaemonSets {
		if !slices.Contains(given, entry.Key()) {
			cm.BinaryData["the cluster's "+entry.Key().String()] = patch.JSON(entry.Manifest)
		}
	}
}

func (s *session) change(ctx context.Context, inst installation, in *config.Input, entry config.DaemonSet, nodes []*view.Node) (change, error) {
	c := change{DaemonSet: entry.Key(), Action: actionCreate}
	o, err := s.observe(ctx, entry)
	if err != nil {
		return c, err
	}
	rendered, err := daemon.Render(ctx, s.client, entry.Manifest, o.live)
	if apierrors.IsNotFound(err) {
		c.Waits, err = "it waits for its namespace to be created", nil
	}
	if err != nil || o.live == nil {
		return c, err
	}
	now := time.Now()
	before, recorded := inst.Records[entry.Key()]
	if !recorded || before.Released != "" {
		before = daemon.Adoption(o.live, now)
	}
	record := daemon.Propose(before, rendered, now)
	switch {
	case !recorded:
		c.Action = actionAdopt
	case record.Desired.ID == before.Desired.ID:
		c.Action = actionUnchanged
	default:
		c.Action = actionUpdate
	}
	if c.Diff, err = diff(record.Proven, record.Desired); err != nil {
		return c, err
	}
	snapshot, err := s.snapshot(ctx, in, o, record, nodes)
	if err != nil {
		return c, err
	}
	report, forecast := plan.Decide(snapshot).Report, plan.Foresee(snapshot)
	c.Restarts, c.Skipped, c.Dropped = report.Restarts, report.Skipped, report.Dropped
	severalCanaries := c.Restarts > 0 && report.Step != nil && report.Step.Wanted > 1
	if (entry.Rollout.Staging != nil || severalCanaries) && len(forecast.Steps) > 0 {
		c.Schedule, c.warnings = scheduleOf(forecast, snapshot.Now), stagingWarnings(entry, forecast, nodes)
	}
	switch {
	case record.Failure != nil:
		c.Waits = "this template was rejected, and is not tried again until it changes or you run `rollout retry`: " + record.Failure.Message
	case daemon.AwaitsRollback(before, entry):
		c.Waits = "the rollout waits for the rollback that is under way"
	case report.Phase == plan.PhaseWaiting && c.Restarts+len(c.Dropped) > 0:
		c.Waits = report.Message
	case c.Restarts > 0 && (entry.Rollout.Paused || record.Paused):
		c.Waits = "the rollout is paused"
	case c.Restarts > 0 && report.WaitingFor == plan.WaitsForWindow:
		c.Waits = "the rollout waits for the window that opens at " + report.WindowOpens.UTC().Format(time.RFC3339)
	}
	return c, nil
}

func diff(from, to *plan.Revision) (string, error) {
	before, beforeErr := yaml.Marshal(from.Template)
	after, afterErr := yaml.Marshal(to.Template)
	if err := errors.Join(beforeErr, afterErr); err != nil {
		return "", err
	}
	return difflib.GetUnifiedDiffString(difflib.UnifiedDiff{
		A: slices.Collect(strings.Lines(string(before))), B: slices.Collect(strings.Lines(string(after))), Context: 2,
	})
}

// coverage warns of nodes that some required DaemonSets are meant for, and others not.
func coverage(in *config.Input, nodes []*view.Node) []string {
	required := slices.DeleteFunc(slices.Clone(in.DaemonSets), func(ds config.DaemonSet) bool { return !ds.Required })
	constraints := make([]scheduling.Constraints, len(required))
	for i, ds := range required {
		constraints[i] = scheduling.For(&ds.Manifest.Spec.Template.Spec).Tolerating(in.Gate.Toleration())
	}
	var warnings []string
	for i, ds := range required {
		var notes []plan.Note
		for _, node := range nodes {
			fit := constraints[i].Check(&node.Node)
			waitedFor := !fit.Start && (fit.Selected() || in.Gate.IfIneligible == config.IneligibleHold)
			if waitedFor && slices.ContainsFunc(constraints, func(c scheduling.Constraints) bool { return c.Check(&node.Node).Start }) {
				notes = append(notes, plan.Note{Node: node.Name, Reason: plan.Reason(fit.Reason), Message: fit.String()})
			}
		}
		if notes != nil {
			warnings = append(warnings, fmt.Sprintf("%s does not cover nodes that another required DaemonSet does, so a gate there would not open; "+
				"for a selector, see gate.ifIneligible. %s", ds.Key(), plan.Summarize(notes)))
		}
	}
	return warnings
}

// foreignWarnings names the DaemonSets of other teams that would keep nodes gated.
func (s *session) foreignWarnings(ctx context.Context, in *config.Input) []string {
	var warnings []string
	for _, key := range in.Foreign() {
		switch ds, err := existing(s.client.AppsV1().DaemonSets(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})); {
		case err != nil:
			warnings = append(warnings, fmt.Sprintf("%s was not checked: %v", key, err))
		case ds == nil:
			warnings = append(warnings, fmt.Sprintf("%s does not exist, so nodes that wait for it would stay gated; install it, or correct its name", key))
		case !scheduling.For(&ds.Spec.Template.Spec).Tolerates(&in.Gate.Taint):
			warnings = append(warnings, fmt.Sprintf("%s does not tolerate the gate, so nodes that wait for it would stay gated; give it a toleration of %s", key, in.Gate.Taint.Key))
		}
	}
	return warnings
}
