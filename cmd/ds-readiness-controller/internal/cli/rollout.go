package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

const pollInterval = 250 * time.Millisecond

func rolloutCommand(s *session) *cobra.Command {
	parent := &cobra.Command{
		Use: "rollout", Short: "Follow and steer rollouts", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	add := func(verb, short string, run func(context.Context, []string) error) *cobra.Command {
		cmd := &cobra.Command{
			Use: verb + " [[NAMESPACE/]NAME...]", Short: short, RunE: s.connected(run),
			ValidArgsFunction: s.completing(func(ctx context.Context) ([]string, error) {
				inst, err := s.load(ctx)
				var offered []string
				for _, key := range inst.Keys() {
					offered = append(offered, key.Name)
				}
				return offered, err
			}),
		}
		parent.AddCommand(cmd)
		return cmd
	}
	var timeout time.Duration
	add("status", "Wait until the ConfigMap's current content is rolled out, and fail if it is not", func(ctx context.Context, named []string) error {
		return s.await(ctx, named, timeout)
	}).Flags().DurationVar(&timeout, "timeout", 0, "Fail after this long; 0 waits for ever.")
	add("history", "List the latest turns of each DaemonSet's rollouts", s.history)
	add("pause", "Replace no more pods; new nodes still get theirs", s.pause)
	add("resume", "Go on after a pause, or after a failure under onFailure: pause", s.resume)
	add("promote", "Make the candidate the proven revision without waiting for its canary, steps or checks", s.promote)
	var approved approval
	approve := add("approve", "Go on after a step that has passed and has approve: true", func(ctx context.Context, named []string) error {
		return s.approve(ctx, named, approved)
	}).Flags()
	approve.Var((*nonEmpty)(&approved.revision), "revision", "Approve only if this revision is the one that waits.")
	approve.Var((*nonEmpty)(&approved.step), "step", "Approve only if this step is the one that waits. With --revision, the command is safe to repeat.")
	var earlier plan.RevisionID
	add("undo", "Go back to an earlier proven revision, until the template in the ConfigMap changes", func(ctx context.Context, named []string) error {
		return s.undo(ctx, named, earlier)
	}).Flags().Var((*nonEmpty)(&earlier), "to", "The revision, as rollout history lists it. The default is the one before.")
	add("abort", "Give up the unfinished release and roll back; with a name, also a complete one that is still watched", s.abort)
	add("retry", "Try again the nodes that kept the previous revision, or a template that was rejected", s.retry)
	add("restart", "Restart the pods, as a release with a canary", s.restart)

	var daemonSet string
	skip := &cobra.Command{
		Use: "skip NODE...", Short: "Go on without some nodes, and free their slots in the budget", Args: cobra.MinimumNArgs(1),
		RunE: s.connected(func(ctx context.Context, nodes []string) error { return s.skip(ctx, nodes, strings.Fields(daemonSet)) }),
	}
	skip.Flags().StringVar(&daemonSet, "daemonset", "", "The DaemonSet, as NAME or NAMESPACE/NAME. It is needed unless exactly one rollout is unfinished.")
	parent.AddCommand(skip)
	return parent
}

// nonEmpty is a flag that narrows a command. A script's unset variable must not pass for leaving it out.
type nonEmpty string

func (n *nonEmpty) String() string { return string(*n) }
func (n *nonEmpty) Type() string   { return "string" }

func (n *nonEmpty) Set(value string) error {
	if value == "" {
		return errors.New("it is empty; give a value, or leave the flag out")
	}
	*n = nonEmpty(value)
	return nil
}

func released(ds *appsv1.DaemonSet) bool { return ds.Annotations[names.Released] != "" }

// standing is where the wait for one DaemonSet, or for the ConfigMap, stands.
type standing struct {
	DaemonSet config.Key `json:"daemonSet,omitzero"`
	Done      bool       `json:"done"`
	Failed    bool       `json:"failed,omitempty"`
	Message   string     `json:"message"`
	// These are set while the rollout is under way.
	Step       plan.StepName     `json:"step,omitempty"`
	WaitingFor plan.Wait         `json:"waitingFor,omitempty"`
	SoakEnds   time.Time         `json:"soakEnds,omitzero"`
	Checks     []plan.CheckState `json:"checks,omitempty"`
}

func (s standing) String() string {
	if s.DaemonSet.Name == "" {
		return s.Message
	}
	return s.DaemonSet.String() + ": " + s.Message
}

type standings []standing

func (all standings) write(p *page) {
	for _, s := range all {
		if s.WaitingFor == plan.WaitsForSoak && !s.SoakEnds.IsZero() {
			s.Message += fmt.Sprintf(" (%s of the soak left)", timeLeft(s.SoakEnds))
		}
		p.line("%s", s)
	}
}

func (s *session) await(ctx context.Context, named []string, timeout time.Duration) error {
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	var last standings
	var verdict error
	for ; ctx.Err() == nil; backoff.Sleep(ctx, pollInterval) {
		now, err := s.standings(ctx, named)
		if _, mistaken := errors.AsType[config.Problem](err); mistaken || err != nil && last == nil {
			return err
		}
		// A pipeline should outlast an apiserver's restart.
		if err != nil {
			continue
		}
		news := slices.DeleteFunc(slices.Clone(now), func(st standing) bool {
			return st.Failed || slices.ContainsFunc(last, func(told standing) bool { return told.Done == st.Done && told.String() == st.String() })
		})
		last = now
		if s.format == asText {
			verdict = s.print(news)
		}
		if failed := slices.IndexFunc(now, func(st standing) bool { return st.Failed }); failed >= 0 {
			verdict = errors.New(now[failed].String())
		}
		if verdict != nil || !slices.ContainsFunc(now, func(st standing) bool { return !st.Done }) {
			break
		}
	}
	if waiting := slices.IndexFunc(last, func(st standing) bool { return !st.Done }); verdict == nil && waiting >= 0 {
		verdict = fmt.Errorf("not rolled out (%w): %s", context.Cause(ctx), last[waiting])
	}
	if last == nil {
		return context.Cause(ctx)
	}
	if s.format != asText {
		return errors.Join(verdict, s.print(last))
	}
	return verdict
}

func (s *session) standings(ctx context.Context, named []string) (standings, error) {
	inst, err := s.load(ctx)
	switch {
	case err != nil:
		return nil, err
	case inst.configMap == nil:
		return standings{{Failed: true, Message: s.errNoConfigMap().Error()}}, nil
	case inst.refused():
		return standings{{Failed: true, Message: inst.errRefused().Error()}}, nil
	case !inst.current():
		return standings{{Message: "waiting for the controller to read ConfigMap " + s.key.String()}}, nil
	}
	picked, err := inst.pick(named)
	if err != nil {
		return nil, err
	}
	if len(picked) == 0 {
		return standings{{Done: true, Message: "the ConfigMap is accepted, and holds no DaemonSet to roll out"}}, nil
	}
	var all standings
	for _, entry := range picked {
		live, err := existing(s.client.AppsV1().DaemonSets(entry.Key().Namespace).Get(ctx, entry.Key().Name, metav1.GetOptions{}))
		if err != nil {
			return nil, err
		}
		all = append(all, inst.standing(entry, live))
	}
	return all, nil
}

// standing believes a condition only once the state shows that it is about this very manifest.
func (i installation) standing(entry config.DaemonSet, live *appsv1.DaemonSet) standing {
	st := standing{DaemonSet: entry.Key(), Message: "waiting for the controller"}
	record, recorded := i.Records[entry.Key()]
	st.Checks = record.Checks
	switch {
	case i.Blocked[entry.Key()] != "":
		st.Message = "blocked: " + i.Blocked[entry.Key()]
	case live != nil && live.Annotations[names.Released] == string(i.Accepted.UID):
		st.Failed, st.Message = true, "it has been released; to hand it to the controller again, remove its annotation "+names.Released
	case recorded && live != nil && daemon.AwaitsRollback(record, entry):
		st.Message = "waiting for a rollback: " + view.Line(daemon.Condition(live, daemon.RolledOut).Message)
	case !recorded || live == nil || record.Source != daemon.Source(entry.Manifest) || live.Annotations[names.Request] != "":
	case record.Failure != nil:
		st.Failed, st.Message = true, "the rollout failed: "+record.Failure.Message
	case !daemon.Adoption(live, time.Now()).Proven.Equal(record.Proven):
	case record.OnDelete && entry.Manifest.Spec.UpdateStrategy.Type != appsv1.OnDeleteDaemonSetStrategyType:
	default:
		c := daemon.Condition(live, daemon.RolledOut)
		// A release that is watched can lose its completeness again.
		if complete := c.Status == corev1.ConditionTrue; c.Message != "" && (record.Settled || !complete) {
			st.Done, st.Message = complete, view.Line(c.Message)
		}
		if !st.Done {
			st.Step, st.WaitingFor, st.SoakEnds = record.StepName(), waitingFor(live), record.Steps.SoakEnds
		}
		if c := daemon.Condition(live, daemon.NodesSkipped); st.Done && c.Status == corev1.ConditionTrue {
			st.Message += "; skipped " + view.Line(c.Message)
		}
	}
	return st
}

type histories []history

type history struct {
	DaemonSet config.Key      `json:"daemonSet"`
	Proven    plan.RevisionID `json:"proven"`
	Entries   []plan.Entry    `json:"entries"`
}

func (s *session) history(ctx context.Context, named []string) error {
	inst, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return err
	}
	all := histories{}
	for _, entry := range picked {
		if record, recorded := inst.Records[entry.Key()]; recorded {
			all = append(all, history{DaemonSet: entry.Key(), Proven: record.Proven.ID, Entries: record.History})
		}
	}
	return s.print(all)
}

func (s *session) loadPicked(ctx context.Context, named []string) (installation, []config.DaemonSet, error) {
	inst, err := s.loadAccepted(ctx)
	if err != nil {
		return inst, nil, err
	}
	if len(inst.Accepted.DaemonSets) == 0 {
		return inst, nil, fmt.Errorf("ConfigMap %s holds only the gate's rules, so there are no rollouts; add a DaemonSet's manifest with `import`", s.key)
	}
	picked, err := inst.pick(named)
	return inst, picked, err
}

func (all histories) write(p *page) {
	rows := [][]string{{"DAEMONSET", "AGE", "REVISION", "VERDICT", "IMAGES", "MESSAGE"}}
	for _, h := range all {
		for _, e := range h.Entries {
			rows = append(rows, []string{h.DaemonSet.String(), age(e.Time), string(e.Revision), string(e.Verdict), view.Line(strings.Join(e.Images, ",")), e.Message})
		}
	}
	p.table(rows)
}
